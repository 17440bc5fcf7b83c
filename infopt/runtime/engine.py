"""The engine: takes requests from any thread, and steps them together on one executor."""

from collections.abc import Generator, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from infopt.artifact.folder import Artifact
from infopt.errors import UsageError
from infopt.ir.signature import MAIN
from infopt.runtime.builds import Build
from infopt.runtime.decoding.replies.pieces import Piece
from infopt.runtime.executor import Executor, Floats, Span
from infopt.runtime.generation import Generation
from infopt.runtime.inputs import InputProcessor, Prompt
from infopt.runtime.locks import Lock
from infopt.runtime.request import Request
from infopt.runtime.scheduler import Scheduler
from infopt.runtime.speculation import Speculator
from infopt.runtime.speculation.drafter import Drafter
from infopt.runtime.state.static import source_of


@dataclass(frozen=True)
class EngineStats:
    running: int
    """Requests that have a cache slot."""
    waiting: int
    cache_bytes: int
    """In use, the prefixes of finished requests included."""
    cache_limit_bytes: int


def texts(pieces: Generator[Piece, None, None]) -> Iterator[str]:
    """Those of the answer. Closing this closes `pieces`."""
    with closing(pieces):
        yield from (piece.text for piece in pieces if piece.kind == "text")


class Engine:
    """A model's `engine`. It has no thread of its own: requests advance only while some caller steps it.

    Any thread may call any method. A forked process starts with no requests.
    """

    def __init__(
        self,
        artifact: Artifact,
        build: Build,
        executor: Executor,
        drafters: Sequence[Drafter] = (),
        cache_memory: int | None = None,
        adapters: Sequence[str] = (),
    ) -> None:
        self.artifact, self.build = artifact, build
        self.executor = executor
        """For raw steps, which belong inside `spare_slot`."""
        self._scheduler = Scheduler(executor, Speculator(executor, drafters), cache_memory)
        self._lock = Lock(in_child=self._scheduler.drop_requests, survives_fork=build.backend.device == "cpu")
        self.inputs = InputProcessor(artifact, self._scheduler.slots.max_context, adapters)

    def request(self, prompt: Prompt, **options: Any) -> Request:
        """Check and tokenize a prompt, with the options of `Model.generate`. The request is not yet submitted."""
        return self.inputs.requests([prompt], 1, options)[0]

    def submit(self, *requests: Request) -> None:
        """They join at the next step. This never waits for a step that is under way."""
        self._scheduler.submit(requests)

    def cancel(self, *requests: Request) -> None:
        """They leave before the next step, and keep the tokens that they have. This never waits either."""
        self._scheduler.cancel(requests)

    def step(self, only: Request | None = None) -> None:
        """Advance the submitted requests by one step, or wait a moment while another thread does.

        A request that fails is given its `error`, and the others go on. With `only`, the others sit the step out.
        """
        self._lock.run_if_free(lambda: self._scheduler.step(only))

    def statistics(self) -> EngineStats:
        return self._lock.run(self._statistics)

    def run(self, requests: Sequence[Request]) -> list[Generation]:
        """Submit the requests and step until all have finished. An error or an interrupt cancels the rest."""
        # In sorted order, prompts with a common prefix run while it is in the cache (BatchLLM, Zheng et al., 2024).
        with self._submitted(ordered := sorted(requests, key=lambda request: request.tokens)):
            for request in ordered:
                while not self._step_for(request):
                    pass
        return [request.result() for request in requests]

    def stream(self, request: Request) -> Iterator[str]:
        """Submit the request, and step as its text is read. Closing the iterator cancels it."""
        return texts(self.stream_reply(request))

    def stream_reply(self, request: Request) -> Generator[Piece, None, None]:
        """As `stream`, with the reasoning and the calls too."""
        sent = 0
        with self._submitted([request]):
            while True:
                finished, pieces = self._step_for(request), request.output[sent:]
                sent += len(pieces)
                yield from pieces
                if finished:
                    return

    def logits(
        self,
        token_ids: Sequence[int],
        last: int | None = None,
        adapter: str | None = None,
        source: Prompt | None = None,
    ) -> Floats:
        """See `Model.logits`."""
        ids, number = self.inputs.decoder_ids(token_ids, source), self.inputs.adapter_number(adapter)
        if last is not None and not 0 < last <= len(ids):
            raise UsageError(f"last must be 1 to {len(ids)}, the number of tokens, not {last}.")
        return self._lock.run(lambda: self._logits(ids, last or len(ids), number))

    def reset(self) -> None:
        """Forget the cached prefixes and whatever the drafters have learned, and free their memory."""
        self._lock.run(self._scheduler.reset)

    def drop_prefixes(self, keep: int = 0) -> None:
        """Free the cached prefixes of finished requests, except for the latest `keep`."""
        self._lock.run(lambda: self._scheduler.drop_prefixes(keep))

    @contextmanager
    def spare_slot(self) -> Iterator[int]:
        """An empty cache slot, and the sole use of `executor`. Call nothing else of the engine's meanwhile."""
        with self._lock, self._scheduler.spare_slot() as slot:
            yield slot

    @contextmanager
    def _submitted(self, requests: list[Request]) -> Iterator[None]:
        try:
            self.submit(*requests)
            yield
        finally:
            self.cancel(*requests)

    def _step_for(self, request: Request) -> bool:
        """Step as `step` does, and say whether `request` is finished.

        The thread that is stepping tends to keep the lock. That helps, since each thread has its own kernel threads.
        """
        self._lock.run_if_free(lambda: self._scheduler.step_for(request))
        has_left = request.has_left
        if has_left and request.error:
            raise request.error
        return has_left

    def _statistics(self) -> EngineStats:
        scheduler = self._scheduler
        scheduler.read_inbox()
        used, limit = self.executor.held_bytes(), scheduler.slots.capacity
        return EngineStats(len(scheduler.slots.running), len(scheduler.waiting), used, limit)

    def _logits(self, ids: list[int], last: int, adapter: int) -> Floats:
        logits = np.empty((last, self.executor.signature.graphs[MAIN].logits), np.float32)
        first, filled = len(ids) - last, 0
        with self._scheduler.spare_slot() as slot:
            self.executor.set_adapter(slot, adapter)
            self.executor.set_source(slot, source_of(ids))
            self.executor.expect(slot, len(ids))
            while (start := self.executor.position(slot)) < len(ids):
                chunk = ids[start : start + self._scheduler.evictor.make_room(slot)]
                wanted = range(max(first - start, 0), len(chunk))
                span = Span(slot, chunk, wanted, prompt=1 - start)
                logits[filled : filled + len(wanted)] = self.executor.step([span]).logits
                filled += len(wanted)
        return logits
