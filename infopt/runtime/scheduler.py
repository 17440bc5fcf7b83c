"""Fills steps from requests, which join and leave at any step (Orca, Yu et al., 2022).

Decoding tokens go first, and then a chunk of prompt that is small enough not to stall them (Sarathi-Serve, Agrawal et
al., 2024). A small batch with no prompt to read fills its step with drafts.

The requests of one call are a group. When slots or memory run short, the groups get equal numbers of slots. A request
that gives up its slot goes on later from what the cache has kept of it.
"""

import itertools
import logging
import time
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from infopt.runtime.executor import MAX_STEP_TOKENS, NO_ADAPTER, Executor, Span
from infopt.runtime.request import Request, top_k_for
from infopt.runtime.speculation import Speculator
from infopt.runtime.state.eviction import Evictor
from infopt.runtime.state.slots import Slots
from infopt.runtime.waiting import Waiting

_log = logging.getLogger("infopt")

MAX_RUNNING = 32
_SHARED_STEP_TOKENS = 64
"""The size of a step that reads a prompt while others decode."""


class Scheduler:
    """Only `submit` and `cancel` may be called while another thread steps.

    Ctrl-C can interrupt the cache's bookkeeping at any line. So after one, the next call empties the cache and starts
    each request again from its tokens.
    """

    def __init__(self, executor: Executor, speculator: Speculator, memory: int | None = None) -> None:
        self._executor, self._speculator = executor, speculator
        self.evictor = Evictor(executor)
        self.slots = Slots(executor, self.evictor, memory)
        self.waiting = Waiting()
        self._inbox: deque[tuple[Request, bool]] = deque()
        """Requests that were submitted (True) or cancelled (False) since the last step."""
        self._requests: dict[Request, None] = {}
        """All that have been submitted and have not left, wherever they are."""
        self._is_changing = False
        self._turns = itertools.cycle(("shortest", "oldest", "shortest", "smallest group"))

    def submit(self, requests: Iterable[Request]) -> None:
        self._inbox.extend([(request, True) for request in requests])

    def cancel(self, requests: Iterable[Request]) -> None:
        self._inbox.extend([(request, False) for request in requests if not request.has_left or request.is_paused])

    def read_inbox(self) -> None:
        """Act on `submit` and `cancel` now, rather than at the next step."""
        if self._inbox:
            with self._changing():
                pass

    def step(self, only: Request | None = None) -> None:
        """A request that fails is given its `error`, and the others go on. With `only`, the others wait."""
        with self._changing():
            self._admit()
            if self.slots.running:
                requests = {slot: each for slot, each in self.slots.running.items() if only in (None, each)}
                self._try(requests or dict(self.slots.running))  # `only` may be waiting for their memory.
                for slot in self.slots.running:
                    self.slots.snapshots.take(slot)
            for request in [each for each in self.slots.running.values() if each.is_due_to_leave]:
                is_paused, request.has_left = request.is_paused, True
                self._release(request, is_paused)

    def step_for(self, request: Request) -> None:
        """Take a step unless `request` has left. One that `drop_requests` dropped is taken up again."""
        if not request.has_left:
            if request not in self._requests:
                self.submit([request])
            self.step()

    def drop_requests(self) -> None:
        """For a forked process, which lacks the threads that were waiting for them."""
        self._inbox.clear()
        if self._requests:
            self._requests, self._is_changing = {}, True

    def reset(self) -> None:
        with self._changing():
            self.slots.forget()
            self._speculator.reset()

    def drop_prefixes(self, keep: int) -> None:
        with self._changing():
            self.slots.forget(keep)

    @contextmanager
    def spare_slot(self) -> Iterator[int]:
        with self._changing():
            self._executor.set_adapter(slot := self.slots.unused(), NO_ADAPTER)
            yield slot
            self._executor.keep(slot, ())
            self._executor.set_source(slot, None)

    @contextmanager
    def _changing(self) -> Iterator[None]:
        if self._is_changing:
            self._recover()
        self._is_changing = True
        while self._inbox:  # Each is removed only once it has been handled, in case of an interrupt.
            request, is_submitted = self._inbox[0]
            if is_submitted:
                self._add(request)
            else:
                self._release(request)
                self.slots.let_go(request)
            self._inbox.popleft()
        yield
        self._is_changing = False

    def _recover(self) -> None:
        self._executor.clear()
        self.slots.clear()
        self._speculator.recover()
        self.waiting = Waiting()
        for request in list(self._requests):
            request.recover()
            if request.is_due_to_leave:
                request.has_left = True
                del self._requests[request]
            else:
                self.waiting.add(request)

    def _add(self, request: Request) -> None:
        if request.is_due_to_leave:
            request.has_left = True
        elif request not in self._requests:
            self._requests[request] = None
            self.waiting.add(request)

    def _release(self, request: Request, is_paused: bool = False) -> None:
        self._requests.pop(request, None)
        self.waiting.discard(request)
        for slot in [slot for slot, running in self.slots.running.items() if running is request]:
            self.slots.release(slot, is_paused)

    def _admit(self) -> None:
        promised = 0  # Slots that are left free for requests that wait for a prefix.
        for request in self.waiting.next(MAX_RUNNING, self.slots.shares()) if self.waiting else ():
            is_full = len(self.slots.running) + promised >= MAX_RUNNING
            if is_full and self._slot_owed_to(request) is None:
                break
            if self.slots.would_gain_by_waiting(request):
                promised += 1
            elif not self._start(request, is_full):
                break
        for request in self.slots.make_room():
            self.waiting.add(request, first=True)

    def _start(self, request: Request, is_full: bool) -> bool:
        while is_full or not self.slots.take(request):
            if (slot := self._slot_owed_to(request)) is None:
                return False
            self.waiting.add(self.slots.release(slot), first=True)
            is_full = False
        self.waiting.discard(request)
        return True

    def _slot_owed_to(self, request: Request) -> int | None:
        """One of a group that would still have as many as the request's own, after giving it up."""
        if not self.slots.running:
            return None
        slot, shares = self.slots.first_to_stop(), self.slots.shares()
        return slot if shares[self.slots.running[slot].group] > shares[request.group] + 1 else None

    def _try(self, requests: dict[int, Request]) -> None:
        try:
            self._advance(requests)
        except Exception as error:
            if len(requests) == 1:
                next(iter(requests.values())).error = error
                return
            for slot, request in requests.items():
                if not request.is_due_to_leave:
                    self._try({slot: request})
            if not any(request.error for request in requests.values()):
                _log.warning("A step of %d requests failed, and was taken for each alone: %r", len(requests), error)

    def _advance(self, requests: dict[int, Request]) -> None:
        executor, rooms, pending = self._executor, {}, {}
        for slot, request in requests.items():
            if (lost := executor.position(slot) + 1 - len(request.tokens)) > 0:  # To an error.
                executor.truncate(slot, executor.length(slot) - lost)
            end, position = executor.expect(slot, len(request.tokens)), executor.position(slot)
            rooms[slot], pending[slot] = (
                min(self.evictor.make_room(slot), self.slots.snapshots.room(slot), end - position),
                len(request.tokens) - position,
            )
        decoding = sum(pending[slot] == 1 and len(each.tokens) > each.prompt_length for slot, each in requests.items())
        if decoding == len(requests) and self._speculator.step(requests, rooms):
            return

        spans, room = [], _SHARED_STEP_TOKENS if decoding else MAX_STEP_TOKENS
        for slot in self._in_turn(requests, pending):
            if count := min(pending[slot], rooms[slot], room):
                request, start, room = requests[slot], executor.position(slot), room - count
                wanted = range(count) if request.is_scoring else range(count - (count == pending[slot]), count)
                spans.append(
                    Span(slot, request.tokens[start : start + count], wanted, prompt=request.prompt_length - start)
                )
        self._step_plainly(spans, requests)

    def _step_plainly(self, spans: list[Span], requests: dict[int, Request]) -> None:
        began, wanting = time.perf_counter(), [(span, requests[span.slot]) for span in spans if span.wanted]
        result, row = self._executor.step(spans, top_k_for(request for _, request in wanting)), 0
        for span, request in wanting:
            first, row, end = row, row + len(span.wanted), self._executor.position(span.slot)
            if request.is_scoring:
                request.score(end - len(span.tokens), result.logits[first:row])
            if end == len(request.tokens) and not request.is_done:
                is_decoding = request.wants_drafts
                request.advance(result, row - 1)
                request.drafting.plain_seconds += is_decoding * (time.perf_counter() - began)
        for span, own in zip(spans, result.split(spans), strict=True) if result.features is not None else ():
            assert own.features is not None
            self._speculator.read_features(span.slot, requests[span.slot], own.features)

    def _in_turn(self, requests: dict[int, Request], pending: dict[int, int]) -> list[int]:
        """By turns the shortest prompt goes first, for a quick answer, or the oldest, so that none starves, or that of
        the smallest group, so that it need not wait for all the prompts of a large one.
        """
        turn = next(self._turns)
        if len(requests) == 1:
            return list(requests)
        if turn == "shortest":
            return sorted(requests, key=pending.__getitem__)
        if turn == "oldest":
            return sorted(requests, key=lambda slot: pending[slot] > 1)
        shares = self.slots.shares()
        return sorted(requests, key=lambda slot: (pending[slot] > 1, shares[requests[slot].group]))
