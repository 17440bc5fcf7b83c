"""Fills steps from requests, which join and leave at any step (Orca, Yu et al., 2022).

Decoding tokens go first, and then a chunk of prompt that is small enough not to stall them (Sarathi-Serve, Agrawal et
al., 2024). A small batch with no prompt to read fills its step with drafts.
"""

import itertools
import logging
from collections import OrderedDict, deque

from infopt.runtime.eviction import Evictor
from infopt.runtime.executor import MAX_STEP_TOKENS, Executor, Span
from infopt.runtime.request import Request, top_k_for
from infopt.runtime.slots import Slots
from infopt.runtime.speculation import MAX_DRAFTING, Speculator

_log = logging.getLogger("infopt")

MAX_RUNNING = 32
_SHARED_STEP_TOKENS = 64
"""The size of a step that reads a prompt while others decode."""


class Scheduler:
    """When memory runs out, the latest request gives up its slot and reads its tokens again later."""

    def __init__(self, executor: Executor, speculator: Speculator, memory: int | None = None) -> None:
        self._executor, self._speculator = executor, speculator
        self.evictor = Evictor(executor)
        self.slots = Slots(executor, self.evictor, memory)
        self.waiting: OrderedDict[Request, None] = OrderedDict()
        self.arrivals: deque[Request] = deque()
        """To be submitted at the next step. Only this may be used while another thread steps."""
        self._turns = itertools.cycle((True, False))

    def submit(self, request: Request) -> None:
        request.has_left = request.is_done
        if not request.is_done:
            self.waiting[request] = None

    def release(self, request: Request) -> None:
        """Stop working on a request, finished or not."""
        self._take_arrivals()
        self.waiting.pop(request, None)
        for slot in [slot for slot, running in self.slots.running.items() if running is request]:
            self.slots.release(slot)

    def step(self, only: Request | None = None) -> None:
        """A request that fails is given its `error`, and the others go on. With `only`, the others wait."""
        self._admit()
        if not self.slots.running:
            return
        requests = {slot: each for slot, each in self.slots.running.items() if only in (None, each)}
        try:
            self._try(requests or dict(self.slots.running))  # `only` may be waiting for their memory.
        finally:
            for slot in [slot for slot, each in self.slots.running.items() if each.is_done]:
                self.slots.release(slot).has_left = True

    def _take_arrivals(self) -> None:
        while self.arrivals:
            self.submit(self.arrivals.popleft())

    def _admit(self) -> None:
        self._take_arrivals()
        for request in list(itertools.islice(self.waiting, MAX_RUNNING - len(self.slots.running))):
            if not self.slots.would_gain_by_waiting(request):
                if not self.slots.take(request):
                    break
                del self.waiting[request]
        for request in self.slots.make_room():
            self.waiting[request] = None
            self.waiting.move_to_end(request, last=False)

    def _try(self, requests: dict[int, Request]) -> None:
        try:
            self._advance(requests)
        except Exception as error:
            if len(requests) == 1:
                next(iter(requests.values())).error = error
                return
            for slot, request in requests.items():
                if not request.is_done:
                    self._try({slot: request})
            if not any(request.error for request in requests.values()):
                _log.warning("A step of %d requests failed, and was taken for each alone: %r", len(requests), error)

    def _advance(self, requests: dict[int, Request]) -> None:
        executor, rooms, pending = self._executor, {}, {}
        for slot, request in requests.items():
            if (lost := executor.position(slot) + 1 - len(request.tokens)) > 0:  # To an interrupt or an error.
                executor.truncate(slot, executor.length(slot) - lost)
            rooms[slot], pending[slot] = self.evictor.make_room(slot), len(request.tokens) - executor.position(slot)
        decoding = sum(pending[slot] == 1 and len(each.tokens) > each.prompt_length for slot, each in requests.items())
        if decoding == len(requests) <= MAX_DRAFTING and any(request.wants_drafts for request in requests.values()):
            self._speculator.step(requests, rooms)
            return

        spans, room = [], _SHARED_STEP_TOKENS if decoding else MAX_STEP_TOKENS
        # By turns the shortest prompt goes first, for a quick answer, and the oldest, so that none starves.
        for slot in sorted(requests, key=pending.__getitem__ if next(self._turns) else lambda slot: pending[slot] > 1):
            if count := min(pending[slot], rooms[slot], room):
                request, start, room = requests[slot], executor.position(slot), room - count
                wanted = (-1,) if count == pending[slot] else ()
                spans.append(
                    Span(slot, request.tokens[start : start + count], wanted, prompt=request.prompt_length - start)
                )
        choosing = [requests[span.slot] for span in spans if span.wanted]
        result = executor.step(spans, top_k_for(choosing))
        for row, request in enumerate(choosing):
            request.advance(result, row)
