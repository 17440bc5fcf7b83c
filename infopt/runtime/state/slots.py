"""Shares the cache's memory among running requests and the prefixes that finished ones leave behind."""

import math
from collections import Counter
from collections.abc import Hashable
from typing import NamedTuple

from infopt.ir.signature import MAIN
from infopt.runtime.executor import Executor, shared_length
from infopt.runtime.request import Request
from infopt.runtime.state.eviction import Evictor
from infopt.runtime.state.snapshots import Snapshots

DEFAULT_MEMORY = 2**30
"""Bytes, unless one whole context takes more."""
_DEFAULT_SNAPSHOTS = 4
"""Of recurrent state, which the default has room for beside a whole context."""
_MOST_IDLE = {True: 64, False: 4}
"""By whether the executor shares prefixes. One that does not also has a row for each slot in its steps. With an
encoder a prefix serves only its own source, so few are worth keeping either."""
_ROOM_TO_START, _ROOM_TO_GO_ON = 128, 48
"""Entries to spare for each running request. The gap keeps one from being started and stopped by turns."""
_WORTH_WAITING_FOR = 8
"""Tokens."""


class _Prefix(NamedTuple):
    slot: int
    """-1 if there is none."""
    length: int
    """How many of a request's tokens the slot can give it."""
    parted: int
    """The most of them that any slot has read, whether or not it can go back to there."""


class _Contents(NamedTuple):
    """What a slot was last given."""

    tokens: list[int]
    prompt_length: int

    @classmethod
    def of(cls, request: Request) -> "_Contents":
        return cls(request.tokens, request.prompt_length)


class Slots:
    """A request starts from the longest prefix in a slot of its own adapter and source.

    Idle slots are dropped, least lately used first.
    """

    def __init__(self, executor: Executor, evictor: Evictor, memory: int | None) -> None:
        self._executor, self._evictor = executor, evictor
        self.snapshots, signature = Snapshots(executor), executor.signature
        self._longest = signature.token_budget.tokens if signature.token_budget else signature.max_context
        whole = self._longest * executor.entry_bytes + executor.fixed_bytes
        on_host = max(DEFAULT_MEMORY, whole + _DEFAULT_SNAPSHOTS * executor.state_bytes)
        self.capacity = memory or executor.default_cache_memory() or on_host
        """In bytes."""
        executor.expect_cache(self.capacity)
        fits = whole <= self.capacity
        self.max_context = (
            signature.max_context if fits else (self.capacity - executor.fixed_bytes) // executor.entry_bytes
        )
        self._shares = executor.shares_prefixes and not signature.token_budget  # Eviction rewrites what was shared.
        self._is_sparse = signature.graphs[MAIN].is_sparse
        self.running: dict[int, Request] = {}
        """In the order of their starting."""
        self._idle: dict[int, _Contents] = {}
        self._paused: dict[int, Request] = {}
        """The idle slots that a search will come back to. Only a lack of memory takes those away."""

    def unused(self) -> int:
        taken = self.running.keys() | self._idle.keys()
        return min(set(range(len(taken) + 1)) - taken)

    def shares(self) -> Counter[Hashable]:
        """How many running requests each group has."""
        return Counter(request.group for request in self.running.values())

    def first_to_stop(self) -> int:
        """The latest slot of the groups that have the most."""
        shares = self.shares()
        return max(reversed(self.running), key=lambda slot: shares[self.running[slot].group])

    def clear(self) -> None:
        """For an executor that has been cleared."""
        self.running, self._idle, self._paused = {}, {}, {}

    def would_gain_by_waiting(self, request: Request) -> bool:
        """Whether a running request is about to read a part of this one's prompt."""
        gains = {}
        for slot, other in self.running.items():
            is_reading = self._serves(slot, request) and self._executor.position(slot) < other.prompt_length
            if is_reading and self._executor.suits(slot, len(request.tokens)):
                common = self._common(_Contents.of(other), request, other.prompt_length)
                # Under a token budget, the middle of a long prompt is gone again too soon to be waited for.
                gains[slot] = common if common >= other.prompt_length - 1 else min(common, self._longest)
        if max(gains.values(), default=0) < _WORTH_WAITING_FOR:
            return False
        least = self._longest_prefix(request).length + _WORTH_WAITING_FOR
        return any(gain >= least and self.snapshots.promise(slot, gain) for slot, gain in gains.items())

    def take(self, request: Request) -> bool:
        """Start a request, unless it must wait for memory."""
        source, shared, parted = self._longest_prefix(request)
        entries = shared and shared - self._evictor.evicted(source)
        if is_idle := source in self._idle:
            self._idle[source] = self._idle.pop(source)
        needed = self._goal(request, _ROOM_TO_START) - (entries if self._shares else 0)
        needed = needed * self._executor.entry_bytes + self._executor.state_bytes
        if static := self._executor.static:
            needed += static.held_bytes(request.source) - static.held_bytes()
        is_anothers = self._paused.get(source, request) is not request  # Then even its last entry is needed.
        goes_on = is_idle and self._executor.position(source) <= shared + (not is_anothers)
        if not goes_on and self._drop_until_fits(needed, _ROOM_TO_START, keeping=is_idle):
            slot = self.unused()
            if entries:
                self._executor.copy_prefix(source, slot, entries)
                self._evictor.copy(source, slot)
        elif is_idle:
            del self._idle[slot := source]
            self._executor.truncate(slot, entries)
        elif self.running:
            return False
        else:
            slot = self.unused()
        self._executor.set_adapter(slot, request.adapter)
        self._executor.set_source(slot, request.source)
        self._paused = {own: each for own, each in self._paused.items() if own != slot and each is not request}
        self.running[slot] = request
        self.snapshots.plan(slot, request, parted)
        request.start(shared)
        return True

    def release(self, slot: int, is_paused: bool = False) -> Request:
        request = self.running.pop(slot)
        if self._executor.length(slot):
            self._idle[slot] = _Contents.of(request)
            if is_paused:
                self._paused[slot] = request
        else:
            self._executor.set_source(slot, None)
        finished = [slot for slot in self._idle if slot not in self._paused]
        for old in finished[: -_MOST_IDLE[self._executor.shares_prefixes and not self._executor.static]]:
            self._free(old)
        return request

    def let_go(self, request: Request) -> None:
        """Of a paused one. Its slot is freed, unless it is its group's last, which is kept for the prompt's sake."""
        for slot in [slot for slot, paused in self._paused.items() if paused is request]:
            del self._paused[slot]
            if any(each.group == request.group for each in (*self._paused.values(), *self.running.values())):
                self._free(slot)

    def make_room(self) -> list[Request]:
        """For a step. Returns the requests that lost their slots to it, in that order."""
        stopped = []
        while not self._drop_until_fits(0, _ROOM_TO_GO_ON):
            if not any(map(self.snapshots.drop, self.running)):
                if len(self.running) <= 1:
                    break
                stopped.append(self.release(self.first_to_stop()))
        return stopped

    def forget(self, keeping: int = 0) -> None:
        """Free idle slots, but for the latest few."""
        while len(self._idle) > keeping:
            self._free(next(iter(self._idle)))

    def _free(self, slot: int) -> None:
        del self._idle[slot]
        self._paused.pop(slot, None)
        self._executor.keep(slot, ())
        self._executor.set_source(slot, None)

    def _serves(self, slot: int, request: Request) -> bool:
        return self._executor.adapter(slot) == request.adapter and self._executor.source(slot) == request.source

    def _drop_until_fits(self, more: int, spare: int, keeping: int = 0) -> bool:
        """Until so many `more` bytes fit, beside `spare` entries for each running request."""
        while self._needed(spare) + more > self.capacity:
            if len(self._idle) <= keeping:
                return False
            self.forget(len(self._idle) - 1)
        return True

    def _needed(self, spare: int) -> int:
        executor, states = self._executor, self._executor.recurrent
        entries = executor.held_entries() if self._shares else sum(map(executor.length, (*self.running, *self._idle)))
        entries += sum(max(self._goal(each, spare) - executor.length(slot), 0) for slot, each in self.running.items())
        recurrent = (
            states.held_bytes() + executor.state_bytes * sum(map(states.needs_array, self.running)) if states else 0
        )
        return entries * executor.entry_bytes + recurrent + (executor.static.held_bytes() if executor.static else 0)

    def _goal(self, request: Request, spare: int) -> int:
        return min(len(request.tokens) + min(request.room, spare), self._longest)

    def _longest_prefix(self, request: Request) -> _Prefix:
        if len(request.tokens) > request.prompt_length:  # A beam comes here for each token, and its parent is near.
            own = {
                slot: _Contents.of(x) for slot, x in (self._paused | self.running).items() if x.group == request.group
            }
            if (found := self._longest_among(own, request)).length == request.most_cached:
                return found
        return self._longest_among(self._idle | {slot: _Contents.of(x) for slot, x in self.running.items()}, request)

    def _longest_among(self, slots: dict[int, _Contents], request: Request) -> _Prefix:
        """Of equals, that of an idle slot that ends there."""
        best, rank, parted = (-1, 0), (0, math.inf), 0
        for slot, known in slots.items():
            if not self._serves(slot, request):
                continue
            shared = self._common(known, request, position := self._executor.position(slot))
            parted = max(parted, shared)
            shared = self._executor.reachable(slot, shared) if self._executor.recurrent else shared
            own = (shared, -position if slot in self._idle else -math.inf)
            if (
                own > rank
                and self._executor.suits(slot, len(request.tokens))
                and self._evictor.can_rewind(slot, shared)
            ):
                best, rank = (slot, shared), own
        return _Prefix(*best, parted)

    def _common(self, known: _Contents, request: Request, most: int) -> int:
        """A sparse graph computes a prompt otherwise than what follows it, so the prompts must end alike."""
        if self._is_sparse and known.prompt_length != request.prompt_length:
            most = min(most, known.prompt_length, request.prompt_length)
        return shared_length(known.tokens, request.tokens, min(most, request.most_cached))
