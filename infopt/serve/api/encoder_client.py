"""How the server's event loop reaches an encoder, which runs on a thread of its own."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np

from infopt.runtime.encoding.encoder import Encoder
from infopt.runtime.encoding.executor import Text, steps
from infopt.runtime.engine import EngineStats
from infopt.runtime.executor import Floats
from infopt.serve.api.protocol import ApiError
from infopt.serve.api.request_log import DISCONNECTED


class EncoderClient:
    """Requests take turns, a step each, so that a large one keeps no small one waiting."""

    def __init__(self, encoder: Encoder) -> None:
        self.encoder, self._thread, self._requests = encoder, ThreadPoolExecutor(1, "infopt-encoder"), 0

    @contextmanager
    def admitted(self, most: int) -> Iterator[None]:
        if self._requests >= most:
            raise ApiError(429, "The server's queue is full. Try again shortly.", "queue_full")
        self._requests += 1
        try:
            yield
        finally:
            self._requests -= 1

    async def run(self, texts: Sequence[Text], has_left: Callable[[], Awaitable[bool]]) -> Floats:
        results, loop = np.empty((len(texts), self.encoder.width), np.float32), asyncio.get_running_loop()
        for group in steps(texts):
            if await has_left():
                raise ApiError(DISCONNECTED, "The client has left.")
            results[group] = await loop.run_in_executor(self._thread, self.encoder.run, [texts[x] for x in group])
        return results

    async def statistics(self) -> list[EngineStats]:
        return [EngineStats(min(self._requests, 1), max(self._requests - 1, 0), 0, 0)]

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)
