"""How the server's event loop reaches an encoder or a model for speech, each of which runs on a thread of its own."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import BinaryIO, TypeVar

import numpy as np

from infopt.ir.signature import Task
from infopt.runtime.encoding.encoder import Encoder
from infopt.runtime.encoding.executor import Text, steps
from infopt.runtime.engine import Engine, EngineStats
from infopt.runtime.executor import Floats
from infopt.runtime.speech.transcript import Transcript
from infopt.runtime.speech.transcription import Transcription, TranscriptionOptions
from infopt.serve.api.protocol import ApiError
from infopt.serve.api.request_log import DISCONNECTED

MAX_AUDIO_SECONDS = 2 * 3600

T = TypeVar("T")
HasLeft = Callable[[], Awaitable[bool]]


class Admissions:
    """Counts the requests that are under way."""

    count = 0

    @contextmanager
    def admitted(self, most: int) -> Iterator[None]:
        if self.count >= most:
            raise ApiError(429, "The server's queue is full. Try again shortly.", "queue_full")
        self.count += 1
        try:
            yield
        finally:
            self.count -= 1


class TurnClient(Admissions):
    """Requests take turns, a step or a window each, so that a large one keeps no small one waiting."""

    def __init__(self, task: Task) -> None:
        self.task, self._thread = task, ThreadPoolExecutor(1, f"infopt-{task}")

    async def statistics(self) -> list[EngineStats]:
        return [EngineStats(min(self.count, 1), max(self.count - 1, 0), 0, 0)]

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)

    async def _turn(self, work: Callable[[], T], has_left: HasLeft) -> T:
        if await has_left():
            raise ApiError(DISCONNECTED, "The client has left.")
        return await asyncio.get_running_loop().run_in_executor(self._thread, work)


class EncoderClient(TurnClient):
    def __init__(self, encoder: Encoder) -> None:
        super().__init__(encoder.task)
        self.encoder = encoder

    async def run(self, texts: Sequence[Text], has_left: HasLeft) -> Floats:
        results = np.empty((len(texts), self.encoder.width), np.float32)
        for group in steps(texts):
            results[group] = await self._turn(partial(self.encoder.run, [texts[index] for index in group]), has_left)
        return results


class SpeechClient(TurnClient):
    def __init__(self, engine: Engine) -> None:
        super().__init__("transcribe")
        self._engine = engine

    async def run(self, file: BinaryIO, options: TranscriptionOptions, has_left: HasLeft) -> Transcript:
        transcription = await asyncio.to_thread(Transcription, self._engine, options)
        windows = transcription.windows(file, MAX_AUDIO_SECONDS)
        while await self._turn(lambda: any(True for _ in windows), has_left):
            pass
        return transcription.result()
