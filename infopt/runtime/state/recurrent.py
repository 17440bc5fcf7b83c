"""The recurrent state of each slot, with the ways back that it has.

A draft token is computed from a scratch copy of the state, and logs its inputs. If it is kept, the slot's next step
replays those into the state, which gives the same bits as if it had never been a draft. For going back further there
are snapshots. A snapshot is the state's own array, frozen: whoever steps on from it copies it first.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from infopt.errors import UsageError
from infopt.ir.state import RecurrentState
from infopt.runtime.memory import lazy_zeros

Floats = Any
"""Whatever a `StateMemory` gives."""


class StateMemory:
    """Where states and logs are kept. Here that is in NumPy arrays, and a GPU's executor has its own."""

    def state(self, size: int, source: Floats | None) -> Floats:
        """So many floats: a copy of the `source`, or zeros."""
        state = lazy_zeros((size,), np.float32)
        if source is not None:
            state[:] = source
        return state

    def log(self, rows: int, size: int) -> Floats:
        """A sequence of rows, each of which may outlive the others."""
        return np.empty((rows, size), np.float32)


@dataclass(eq=False)
class _State:
    floats: Floats
    is_frozen: bool = False


@dataclass(frozen=True)
class Recurrence:
    """What a step does to one sequence's state. Its items are the `replayed` tokens, and then the span's own."""

    state: Floats
    replayed: Sequence[Floats]
    """The logged inputs of the earlier tokens that the state has yet to take in."""
    parents: list[int]
    """Of each item, or -1."""
    settled: int
    """So many of the first items, which are a chain, change the state in place."""
    log: Floats
    """A row for the step to fill for each of the last items."""


@dataclass(frozen=True)
class _History:
    state: _State | None = None
    settled: int = 0
    """The entries that the state has taken in."""
    log: tuple[Floats, ...] = ()
    """For each entry after those."""
    snapshots: dict[int, _State] = field(default_factory=dict)


_EMPTY = _History()


class RecurrentStates:
    def __init__(self, sizes: RecurrentState, memory: StateMemory | None = None) -> None:
        self._sizes, self.memory, self._slots = sizes, memory or StateMemory(), dict[int, _History]()

    def held_bytes(self) -> int:
        histories = self._slots.values()
        arrays = {id(x) for each in histories for x in (each.state, *each.snapshots.values()) if x is not None}
        return 4 * (len(arrays) * self._sizes.size + sum(len(each.log) for each in histories) * self._sizes.inputs)

    def needs_array(self, slot: int) -> bool:
        """Whether the slot's next step adds a state to what is held."""
        own = self._slots.get(slot, _EMPTY)
        if own.state is None or not own.state.is_frozen:
            return own.state is None
        others = (each.state for each in self._slots.values() if each is not own)
        snapshots = (x for each in self._slots.values() for x in each.snapshots.values())
        return any(x is own.state for x in (*others, *snapshots))

    def advance(self, slot: int, parents: Sequence[int], drafts: int) -> Recurrence:
        """Record a step of tokens with these `parents`, which the caller must then compute."""
        old = self._slots.get(slot, _EMPTY)
        if (state := old.state) is None or state.is_frozen:
            state = _State(self.memory.state(self._sizes.size, state and state.floats))
        replayed = len(old.log)
        settled = max(replayed + len(parents) - drafts, 0)
        log = self.memory.log(min(drafts, len(parents)), self._sizes.inputs)
        self._slots[slot] = _History(state, old.settled + settled, (*old.log[settled:], *log), old.snapshots)
        items = [*range(-1, replayed - 1), *(replayed + x for x in parents)]
        return Recurrence(state.floats, old.log, items, settled, log)

    def reachable(self, slot: int, length: int) -> int:
        own = self._slots.get(slot, _EMPTY)
        return length if length >= own.settled else max((x for x in own.snapshots if x <= length), default=0)

    def keep(self, slot: int, length: int, path: Sequence[int] = ()) -> None:
        """Keep the first `length` entries, and after them the drafts on a `path`."""
        own = self._slots.get(slot, _EMPTY)
        if not length and not path:
            self._slots.pop(slot, None)
        elif length >= own.settled:
            log = (*own.log[: length - own.settled], *(own.log[entry - own.settled] for entry in path))
            self._slots[slot] = replace(own, log=log)
        elif length in own.snapshots and not path:
            earlier = {at: x for at, x in own.snapshots.items() if at <= length}
            self._slots[slot] = _History(earlier[length], length, (), earlier)
        else:
            raise UsageError(f"A recurrent state has taken in entry {length} for good. Step it as a draft.")

    def discard(self, slot: int) -> int:
        """Go back to the latest snapshot, and return its length."""
        snapshots = self._slots.get(slot, _EMPTY).snapshots
        length = max(snapshots, default=0)
        self._slots[slot] = _History(snapshots.get(length), length, (), snapshots)
        return length

    def copy(self, source: int, target: int, length: int) -> None:
        self._slots[target] = replace(self._slots[source])
        self.keep(target, length)
        _freeze(self._slots[target].state)

    def settled(self, slot: int) -> int:
        return self._slots.get(slot, _EMPTY).settled

    def snapshots(self, slot: int) -> list[int]:
        """The lengths at which the slot has one, in rising order."""
        return sorted(self._slots.get(slot, _EMPTY).snapshots)

    def snapshot(self, slot: int) -> None:
        """Of the entries that are `settled`."""
        if (own := self._slots.get(slot, _EMPTY)).state is not None:
            _freeze(own.state)
            self._slots[slot] = replace(own, snapshots=own.snapshots | {own.settled: own.state})

    def drop_snapshot(self, slot: int, length: int) -> None:
        own = self._slots[slot]
        self._slots[slot] = replace(own, snapshots={at: x for at, x in own.snapshots.items() if at != length})


def _freeze(state: _State | None) -> None:
    if state is not None:
        state.is_frozen = True
