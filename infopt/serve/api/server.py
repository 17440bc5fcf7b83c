"""Listens on a socket until a signal, and then finishes the requests that it has."""

import asyncio
import ipaddress
import signal
import socket
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from types import FrameType
from typing import Any

import uvicorn

from infopt.errors import UsageError
from infopt.serve.api.app import ServerSettings, create_app
from infopt.serve.api.catalog import Catalog, Client
from infopt.serve.api.connections import IDLE_SECONDS, MAX_HEADER_BYTES, Connection, WaitingConnections
from infopt.serve.api.protocol import ApiError

_DRAIN_SECONDS = 10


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
    def __init__(self, first: Client, settings: ServerSettings, others: Mapping[str, Client] | None = None) -> None:
        self._catalog = Catalog({settings.model_name: first, **(others or {})}, settings.adapters)
        connection: Any = partial(Connection, WaitingConnections())
        config = uvicorn.Config(
            create_app(self._catalog, settings),
            http=connection,
            h11_max_incomplete_event_size=MAX_HEADER_BYTES,
            timeout_keep_alive=IDLE_SECONDS,
            ws="none",
            lifespan="off",
            log_level="warning",
        )
        super().__init__(config)

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        for listener in sockets or ():
            print(f"Serving {', '.join(self._catalog.clients)} at {_url(listener)}/v1", flush=True)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Waits while requests are running, but not for a client that has stopped sending or reading."""
        draining = asyncio.create_task(super().shutdown(sockets))
        idle_seconds = 0
        while idle_seconds < _DRAIN_SECONDS and not (await asyncio.wait([draining], timeout=1))[0]:
            with suppress(ApiError):
                idle_seconds += 1
                if any(load.running or load.waiting for load in await self._catalog.statistics()):
                    idle_seconds = 0
        for connection in list(self.server_state.connections):
            connection.transport.abort()
        await draining

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """Unlike uvicorn's, it does not raise the signal again afterwards. A second one ends the process at once."""
        self.should_exit = True
        for each in (signal.SIGINT, signal.SIGTERM):
            signal.signal(each, signal.SIG_DFL)
