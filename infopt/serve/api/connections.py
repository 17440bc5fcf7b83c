"""Bounds what clients can make the server hold by sending half a request, or none.

Past a limit, the connection that has kept the server waiting longest is dropped. Refusing new ones instead would let
those who stall lock out those who do not.
"""

import asyncio
import json
import sys
from dataclasses import dataclass
from typing import Any

import h11
from uvicorn.protocols.http.h11_impl import H11Protocol

from infopt.serve.api.protocol import MAX_BODY_BYTES, ApiError
from infopt.serve.api.request_log import STATUS

MAX_HEADER_BYTES = 64 * 2**10
MAX_WAITING = 2048
"""Connections that are idle, or whose request is still arriving."""
MAX_WAITING_BYTES = 128 * 2**20
REQUEST_SECONDS = 60
"""From a request's first byte to its last."""
IDLE_SECONDS = 75
"""Clients drop idle connections sooner than this, so none is closed just as it is used again."""

_TOO_SLOW = ApiError(408, "The request took too long to arrive. Send it again.", "request_timeout")


@dataclass
class _Wait:
    timer: asyncio.TimerHandle
    size: int = 0


class WaitingConnections:
    """Those on which the server waits for a request, oldest first."""

    def __init__(self) -> None:
        self._waits: dict[Connection, _Wait] = {}
        self._size, self._most = 0, min(MAX_WAITING, _allow_open_files(4 * MAX_WAITING) // 2)

    def add(self, connection: "Connection", size: int) -> None:
        """`size` is how much of its request has come. The clock starts again with the first byte."""
        wait = self._waits.get(connection)
        if wait is None or not (wait.size and size):
            self.remove(connection)
            timer = connection.loop.call_later(REQUEST_SECONDS if size else IDLE_SECONDS, self._drop, connection)
            wait = self._waits[connection] = _Wait(timer)
        self._size, wait.size = self._size - wait.size + size, size
        while len(self._waits) > self._most:
            self._drop(next(iter(self._waits)))
        while self._size > MAX_WAITING_BYTES:
            self._drop(next(each for each, wait in self._waits.items() if wait.size))

    def remove(self, connection: "Connection") -> None:
        if wait := self._waits.pop(connection, None):
            wait.timer.cancel()
            self._size -= wait.size

    def _drop(self, connection: "Connection") -> None:
        self.remove(connection)
        connection.drop()


class Connection(H11Protocol):
    """uvicorn's HTTP, which on its own waits for a request without limit."""

    def __init__(self, waiting: WaitingConnections, **given: Any) -> None:
        super().__init__(**given)
        self._waiting, self._received = waiting, 0

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._waiting.add(self, 0)

    def connection_lost(self, exc: Exception | None) -> None:
        self._waiting.remove(self)
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        self._received += len(data)
        super().data_received(data)

    def handle_events(self) -> None:
        """Called after data comes, and after each response."""
        super().handle_events()
        if self.conn.their_state is h11.IDLE:
            self._received = len(self.conn.trailing_data[0])
        if self.conn.their_state in (h11.IDLE, h11.SEND_BODY):
            self._waiting.add(self, min(self._received, MAX_BODY_BYTES))  # What comes past that is not kept.
        else:
            self._waiting.remove(self)

    def drop(self) -> None:
        if self._received and self.conn.our_state in (h11.IDLE, h11.SEND_RESPONSE) and not self.transport.is_closing():
            body = json.dumps(_TOO_SLOW.body).encode()
            headers = [
                ("content-type", "application/json"),
                ("content-length", str(len(body))),
                ("connection", "close"),
            ]
            response = h11.Response(status_code=_TOO_SLOW.status, headers=headers, reason="Request Timeout")
            self.transport.write(self.conn.send(response) + body)
            if self.cycle and not self.cycle.response_complete:
                self.cycle.disconnected = True
                self.cycle.scope[STATUS] = _TOO_SLOW.status  # type: ignore[literal-required]
        self.transport.abort()


def _allow_open_files(wanted: int) -> int:
    """Raises the process's limit, which is often 1,024, as far toward `wanted` as it may. Returns what it got."""
    if sys.platform == "win32":
        return wanted
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    allowed = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
    if soft != resource.RLIM_INFINITY and soft < allowed:
        resource.setrlimit(resource.RLIMIT_NOFILE, (allowed, hard))
    return allowed
