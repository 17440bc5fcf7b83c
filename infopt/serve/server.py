"""Listens on a socket until a signal, and then finishes the requests that it has."""

import ipaddress
import signal
import socket
from types import FrameType

import uvicorn

from infopt.errors import UsageError
from infopt.serve.app import Settings, create_app
from infopt.serve.engine import Engine


def bind(host: str, port: int) -> socket.socket:
    """Done before the model is loaded, so that a port in use is an early error."""
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        # With the protocol named, asyncio turns off Nagle's delay for each connection.
        listener = socket.socket(family, kind, protocol, socket.create_server(address[:2], family=family).detach())
    except (OSError, UnicodeError) as error:
        raise UsageError(f"Cannot listen on {host}, port {port}: {error}. Choose another --host or --port.") from None
    return listener


def is_loopback(listener: socket.socket) -> bool:
    return ipaddress.ip_address(listener.getsockname()[0]).is_loopback


def _url(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://{f'[{host}]' if ':' in host else host}:{port}"


class Server(uvicorn.Server):
    def __init__(self, engine: Engine, settings: Settings) -> None:
        # Clients drop idle connections sooner than this, so none is closed just as it is used again.
        config = uvicorn.Config(
            create_app(engine, settings), log_level="warning", lifespan="off", timeout_keep_alive=75
        )
        super().__init__(config)
        self._name = settings.model_name

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        for listener in sockets or ():
            print(f"Serving {self._name} at {_url(listener)}/v1", flush=True)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """Unlike uvicorn's, it does not raise the signal again afterwards. A second one ends the process at once."""
        self.should_exit = True
        signal.signal(sig, signal.SIG_DFL)
