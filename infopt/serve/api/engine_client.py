"""How the server's event loop reaches an engine, which is stepped on a thread of its own."""

import asyncio
import math
import queue
import threading
import time
from collections.abc import AsyncGenerator, Callable
from dataclasses import dataclass
from functools import partial
from typing import Protocol

from infopt.runtime.engine import Engine, EngineStats
from infopt.serve.api.protocol import ApiError, Job
from infopt.serve.api.work import Update, Work

_STREAM_SECONDS, _OTHER_SECONDS = 0.04, 1.0
"""Between updates. Each one wakes threads that take a core from the kernels, so they are not sent at every step."""


class EngineClient(Protocol):
    def run(self, job: Job) -> AsyncGenerator[Update, None]:
        """The first update comes with the first token. Closing the generator cancels the job."""

    async def statistics(self) -> list[EngineStats]:
        """One for each replica. Raises if none can answer."""


@dataclass(eq=False)
class _Ticket:
    work: Work
    tell: Callable[[Update | Exception], object]
    told_at: float = -math.inf


class LocalClient:
    """It must be the engine's only user."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._orders: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._tickets: list[_Ticket] = []
        self._stats = self._engine.statistics()
        self._thread = threading.Thread(target=self._loop, name="infopt-engine", daemon=True)
        self._thread.start()

    async def run(self, job: Job) -> AsyncGenerator[Update, None]:
        news: asyncio.Queue[Update | Exception] = asyncio.Queue()
        work = await asyncio.to_thread(Work, self._engine, job)
        loop = asyncio.get_running_loop()
        ticket = _Ticket(work, lambda item: loop.call_soon_threadsafe(news.put_nowait, item))
        self._orders.put(partial(self._start, ticket))
        try:
            while isinstance(item := await news.get(), Update):
                yield item
                if item.is_last:
                    return
            raise item
        finally:
            self._orders.put(partial(self._stop, ticket))

    async def statistics(self) -> list[EngineStats]:
        if not self._thread.is_alive():
            raise ApiError(503, "The engine has stopped.")
        return [self._stats]

    def close(self) -> None:
        self._orders.put(None)
        self._thread.join()

    def _loop(self) -> None:
        while True:
            while not (self._tickets and self._orders.empty()):
                if (order := self._orders.get()) is None:
                    return
                order()
                self._stats = self._engine.statistics()
            try:
                self._engine.step()
            except Exception as error:  # Not the fault of any one request, so all are failed and the cache emptied.
                for ticket in list(self._tickets):
                    self._fail(ticket, error)
                self._engine.reset()
            for ticket in list(self._tickets):
                self._report(ticket)
            self._stats = self._engine.statistics()

    def _start(self, ticket: _Ticket) -> None:
        self._tickets.append(ticket)
        self._engine.submit(*ticket.work.requests)

    def _stop(self, ticket: _Ticket) -> None:
        if ticket in self._tickets:
            self._tickets.remove(ticket)
            self._engine.cancel(*ticket.work.requests)

    def _fail(self, ticket: _Ticket, error: Exception) -> None:
        self._stop(ticket)
        ticket.tell(error)

    def _report(self, ticket: _Ticket) -> None:
        work, now = ticket.work, time.monotonic()
        is_due = now - ticket.told_at > (_STREAM_SECONDS if work.job.streams else _OTHER_SECONDS)
        if work.is_done or (is_due and work.has_output):
            try:
                update = work.update()
            except Exception as error:
                self._fail(ticket, error)
                return
            if update.is_last:
                self._stop(ticket)
            if update.deltas:
                ticket.told_at = now
                ticket.tell(update)
