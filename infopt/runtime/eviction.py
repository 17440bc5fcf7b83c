"""Holds each sequence's cache to a token budget, by the scores of LagKV (Liang et al., 2025).

An entry scores high if its key and value stand out from those that follow it, so no attention weights are needed. All
heads keep the same entries here, by their mean score. A full slot loses a fixed number of entries at once, and no step
crosses that point, so what a token sees depends on the tokens before it alone, however they were grouped into steps.
"""

import numpy as np

from infopt.runtime.executor import MAX_STEP_TOKENS, Executor, Floats


class Evictor:
    """Without a budget it evicts nothing."""

    def __init__(self, executor: Executor) -> None:
        self._executor, self._budget = executor, executor.signature.token_budget
        self._lag = self._budget.evicted_together if self._budget else 0
        """Entries are scored so many at a time, against as many that follow."""
        self._scores: dict[int, Floats] = {}
        """By slot, for the entries after the first few that the last eviction left."""

    def evicted(self, slot: int) -> int:
        return self._executor.position(slot) - self._executor.length(slot)

    def make_room(self, slot: int) -> int:
        """Evict from a slot that is full, and return how many entries its next step may add."""
        if not self._budget:
            return MAX_STEP_TOKENS
        if self._executor.length(slot) >= self._budget.tokens:
            self._evict(slot, self._budget.first, self._budget.recent)
        return min(self._budget.tokens - self._executor.length(slot), MAX_STEP_TOKENS)

    def can_rewind(self, slot: int, tokens: int) -> bool:
        """Whether the slot has all the entries that it had after so many tokens."""
        evicted = self.evicted(slot)
        return not (self._budget and evicted) or tokens - evicted >= self._budget.tokens - self._lag

    def copy(self, source: int, target: int) -> None:
        if source in self._scores:
            self._scores[target] = self._scores[source]

    def _evict(self, slot: int, first: int, recent: int) -> None:
        length = self._executor.length(slot)
        parts = [self._scores[slot]] if self.evicted(slot) else []
        for start in range(first + sum(map(len, parts)), length - recent, self._lag):
            count = min(self._lag, length - recent - start)
            parts.append(_lag_scores(self._executor.read(slot, start, min(start + count + self._lag, length)), count))
        scores = np.concatenate(parts)
        kept = np.sort(np.argsort(scores, kind="stable")[self._lag :])
        self._executor.keep(slot, np.r_[:first, first + kept, length - recent : length])
        self._scores[slot] = scores[kept]


def _lag_scores(arrays: list[Floats], count: int) -> Floats:
    """For the first `count` entries, with a mean of one. The others give each channel's range."""
    shares = [np.full((count, 1), 1 / count, np.float32)]  # A model may have no attention left.
    for array in arrays:
        low, high = array[count:].min(0), array[count:].max(0)
        spreads = ((array[:count] - low) / np.maximum(high - low, 1e-6)).std(-1)
        weights = np.exp(spreads - spreads.max(0))
        shares.append(weights / weights.sum(0))
    return np.concatenate(shares, 1).mean(1) * count
