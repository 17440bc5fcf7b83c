"""Fills steps from requests: decoding tokens first, then as much prompt as there is room for.

A request that decodes alone fills its step with drafts. Several already share each read of the weights.
"""

from collections import deque

from infopt.runtime.executor import MAX_STEP_TOKENS, Executor, Span
from infopt.runtime.request import Request
from infopt.runtime.signature import MAIN
from infopt.runtime.speculation import Speculator

MAX_RUNNING = 16


class Scheduler:
    """The slot of the last request to finish keeps its cache, so the next turn of a chat starts where that ended.

    Failing that, a request copies what it shares with the latest one that is running.
    """

    def __init__(self, executor: Executor, speculator: Speculator) -> None:
        self._executor, self._speculator = executor, speculator
        self._waiting: deque[Request] = deque()
        self._running: dict[int, Request] = {}
        self._idle: dict[int, list[int]] = {}
        """The tokens that idle slots were last given."""

    def submit(self, request: Request) -> None:
        if not request.finish_reason:
            self._waiting.append(request)

    def release(self, request: Request) -> None:
        """Stop working on a request, finished or not."""
        if request in self._waiting:
            self._waiting.remove(request)
        for slot in [slot for slot, running in self._running.items() if running is request]:
            del self._running[slot]
            self.forget()
            self._idle[slot] = self._reusable(request)

    def forget(self) -> None:
        """Free the cache of every idle slot."""
        while self._idle:
            self._executor.keep(self._idle.popitem()[0], ())

    def unused_slot(self) -> int:
        taken = self._running.keys() | self._idle.keys()
        return min(set(range(len(taken) + 1)) - taken)

    def step(self, only: Request | None = None) -> None:
        """With `only`, the other running requests wait."""
        while self._waiting and len(self._running) < MAX_RUNNING:
            self._admit(self._waiting.popleft())
        spans = self._pick({slot: each for slot, each in self._running.items() if only in (None, each)})
        first = self._running[spans[0].slot]
        if len(spans) == 1 and len(spans[0].tokens) == 1 and first.wants_drafts:
            self._speculator.step(spans[0].slot, first)
            if first.finish_reason:
                self.release(first)
        else:
            self._run(spans)

    def _run(self, spans: list[Span]) -> None:
        choosing = [self._running[span.slot] for span in spans if span.wanted]
        needs = [request.sampler.top_k for request in choosing]
        result = self._executor.step(spans, top_k=max(needs, default=0) if all(needs) else 0)
        for row, request in enumerate(choosing):
            request.advance(result, row)
            if request.finish_reason:
                self.release(request)

    def _admit(self, request: Request) -> None:
        if self._idle:
            slot, known = self._idle.popitem()
            self._executor.rewind(slot, known, request.tokens)
        else:
            slot = self.unused_slot()
            for source, latest in list(self._running.items())[-1:]:
                shared = self._executor.shared(source, self._reusable(latest), request.tokens)
                self._executor.copy_prefix(source, slot, shared)
        self._running[slot] = request
        request.start(self._executor.length(slot))

    def _reusable(self, request: Request) -> list[int]:
        """The tokens whose entries are what a prompt would have made of them."""
        is_sparse = self._executor.signature.graphs[MAIN].is_sparse
        return request.tokens[: request.prompt_length] if is_sparse else request.tokens

    def _pick(self, requests: dict[int, Request]) -> list[Span]:
        for slot, request in requests.items():
            self._executor.truncate(slot, len(request.tokens) - 1)  # An interrupt may have lost a step's result.
        pending = {slot: request.tokens[self._executor.length(slot) :] for slot, request in requests.items()}
        spans, room = [], MAX_STEP_TOKENS
        for slot, tokens in sorted(pending.items(), key=lambda item: len(item[1])):
            if room:
                prompt = requests[slot].prompt_length - self._executor.length(slot)
                spans.append(Span(slot, tokens[:room], wanted=(-1,) if len(tokens) <= room else (), prompt=prompt))
                room -= len(spans[-1].tokens)
        return spans
