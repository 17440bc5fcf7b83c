"""How the server's event loop reaches an engine, which is stepped on a thread of its own."""

import asyncio
import math
import queue
import threading
import time
from collections.abc import AsyncGenerator, Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

from infopt.runtime.engine import Engine, EngineStats
from infopt.serve.api.protocol import ApiError, CompletionParams
from infopt.serve.api.request_group import RequestGroup, Update

_STREAM_SECONDS, _OTHER_SECONDS = 0.04, 1.0
"""The time between updates. Sending one wakes threads that compete with the kernels, so not every step does."""
_GRAMMAR_OPTIONS = {"schema", "regex", "grammar", "tools"}


@dataclass(frozen=True)
class Tokenized:
    token_ids: list[int]
    max_context: int


class EngineClient(Protocol):
    def run(self, params: CompletionParams) -> AsyncGenerator[Update, None]:
        """The first update comes with the first token. Closing the generator cancels the request."""

    async def tokenize(self, params: CompletionParams) -> Tokenized:
        """Of its first prompt."""

    async def statistics(self) -> list[EngineStats]:
        """One for each replica. Raises if none can answer."""


@dataclass(eq=False)
class _Subscriber:
    group: RequestGroup
    send: Callable[[Update | Exception], object]
    sent_at: float = -math.inf


class LocalClient:
    """It must be the engine's only user."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._commands: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._subscribers: list[_Subscriber] = []
        self._stats = self._engine.statistics()
        self._grammar_threads = ThreadPoolExecutor(8, "infopt-grammar")
        """Grammars are compiled apart, so that slow ones never keep a request without one waiting."""
        self._thread = threading.Thread(target=self._loop, name="infopt-engine", daemon=True)
        self._thread.start()

    async def run(self, params: CompletionParams) -> AsyncGenerator[Update, None]:
        updates: asyncio.Queue[Update | Exception] = asyncio.Queue()
        loop, threads = (
            asyncio.get_running_loop(),
            self._grammar_threads if params.options.keys() & _GRAMMAR_OPTIONS else None,
        )
        group = await loop.run_in_executor(threads, RequestGroup, self._engine, params)
        subscriber = _Subscriber(group, lambda item: loop.call_soon_threadsafe(updates.put_nowait, item))
        self._commands.put(partial(self._start, subscriber))
        try:
            while isinstance(item := await updates.get(), Update):
                yield item
                if item.is_last:
                    return
            raise item
        finally:
            self._commands.put(partial(self._stop, subscriber))

    async def tokenize(self, params: CompletionParams) -> Tokenized:
        prompt: Any = params.prompts[0]
        inputs = self._engine.inputs
        return Tokenized(await asyncio.to_thread(inputs.tokenize, prompt, params.options), inputs.max_context)

    async def statistics(self) -> list[EngineStats]:
        if not self._thread.is_alive():
            raise ApiError(503, "The engine has stopped.")
        return [self._stats]

    def close(self) -> None:
        self._commands.put(None)
        self._thread.join()
        self._grammar_threads.shutdown(cancel_futures=True)

    def _loop(self) -> None:
        while True:
            while not (self._subscribers and self._commands.empty()):
                if (command := self._commands.get()) is None:
                    return
                command()
                self._stats = self._engine.statistics()
            try:
                self._engine.step()
            except Exception as error:  # Not the fault of any one request, so all are failed and the cache emptied.
                for subscriber in list(self._subscribers):
                    self._fail(subscriber, error)
                self._engine.reset()
            for subscriber in list(self._subscribers):
                self._report(subscriber)
            self._stats = self._engine.statistics()

    def _start(self, subscriber: _Subscriber) -> None:
        self._subscribers.append(subscriber)
        subscriber.group.submit()

    def _stop(self, subscriber: _Subscriber) -> None:
        if subscriber in self._subscribers:
            self._subscribers.remove(subscriber)
            subscriber.group.cancel()

    def _fail(self, subscriber: _Subscriber, error: Exception) -> None:
        self._stop(subscriber)
        subscriber.send(error)

    def _report(self, subscriber: _Subscriber) -> None:
        group, now = subscriber.group, time.monotonic()
        group.advance()
        is_due = now - subscriber.sent_at > (_STREAM_SECONDS if group.params.streams else _OTHER_SECONDS)
        if group.is_done or (is_due and group.has_output):
            try:
                update = group.update()
            except Exception as error:
                self._fail(subscriber, error)
                return
            if update.is_last:
                self._stop(subscriber)
            if update.deltas:
                subscriber.sent_at = now
                subscriber.send(update)
