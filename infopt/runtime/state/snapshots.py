"""Chooses where to keep snapshots of recurrent state, which are the only places that a later prompt can start from.

They are kept where prompts are likely to part: after the first message and the latest ones, at the prompt's end, and
where one has parted before (Marconi, Pan et al., 2025). A few more are spread over the rest.
"""

import itertools

from infopt.runtime.executor import MAX_STEP_TOKENS, Executor
from infopt.runtime.request import Request

_LEAST_GAIN = 16
"""Tokens. Fewer are read again about as quickly as a step is cut in two and the state is copied."""
_LATEST_MESSAGES = 2
_INTERVAL, _MOST_SPREAD = MAX_STEP_TOKENS, 4


class Snapshots:
    """For a model without recurrent state it does nothing."""

    def __init__(self, executor: Executor) -> None:
        self._executor = executor
        self._stops: dict[int, set[int]] = {}
        """By slot, the lengths at which its request wants one."""

    def plan(self, slot: int, request: Request, parted: int) -> None:
        """For a request that is starting. Its first `parted` tokens are those of an earlier one."""
        if self._executor.recurrent:
            ends, stops = request.message_ends(), [0]
            for stop in sorted({*ends[:1], *ends[-_LATEST_MESSAGES:], parted, request.prompt_length - 1}):
                if stop >= stops[-1] + _LEAST_GAIN:
                    stops.append(stop)
            self._stops[slot] = {*stops[1:]}

    def promise(self, slot: int, length: int) -> bool:
        """Have a running request keep one at `length`. False if it is past that."""
        if not self._executor.recurrent:
            return True
        if is_ahead := self._executor.length(slot) < length:
            self._stops[slot].add(length)
        return is_ahead

    def room(self, slot: int) -> int:
        """How many tokens the slot's next step may read."""
        if not self._executor.recurrent:
            return MAX_STEP_TOKENS
        length = self._executor.length(slot)
        return min((stop - length for stop in self._stops[slot] if stop > length), default=MAX_STEP_TOKENS)

    def take(self, slot: int) -> None:
        """After a step, if one is due."""
        if not (states := self._executor.recurrent):
            return
        settled, stops = states.settled(slot), self._stops[slot]
        if settled in stops or settled >= max(states.snapshots(slot), default=0) + _INTERVAL:
            states.snapshot(slot)
            if len({*states.snapshots(slot)} - stops) > _MOST_SPREAD:
                self.drop(slot)

    def drop(self, slot: int) -> bool:
        """The one that is missed least, if there is any. Gaps may be wider further back."""
        if not (states := self._executor.recurrent) or not (kept := states.snapshots(slot)):
            return False
        end, stops = self._executor.length(slot), self._stops.get(slot, ())
        gaps = {at: at - before for before, at in itertools.pairwise([0, *kept])}
        states.drop_snapshot(slot, min(kept, key=lambda at: (at in stops, gaps[at] / (end - at + _INTERVAL))))
        return True
