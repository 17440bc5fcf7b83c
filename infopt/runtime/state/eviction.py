"""Holds each sequence's cache to a token budget, by scores that need no attention weights.

An entry scores high if its key is short, since those draw attention (Devoto et al., 2024), or if its value is unlike
those that follow, which are LagKV's frame of reference (Liang et al., 2025). Scores are averaged over neighbours, as in
SnapKV (Li et al., 2024), since a fact is of use only whole. All heads keep the same entries.

A full slot loses a fixed number of entries at once, and no step crosses that point, so what a token sees depends on the
tokens before it alone, however they were grouped into steps.
"""

import numpy as np

from infopt.runtime.executor import MAX_STEP_TOKENS, Executor, Floats

_NEIGHBOURS = 7
"""On each side, at most."""
_TINY = 1e-6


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
            parts.append(_scores(self._executor.read(slot, start, min(start + count + self._lag, length)), count))
        scores = np.concatenate(parts)
        kept = np.sort(np.argsort(scores, kind="stable")[self._lag :])
        self._executor.keep(slot, np.r_[:first, first + kept, length - recent : length])
        self._scores[slot] = scores[kept]


def _scores(arrays: list[Floats], count: int) -> Floats:
    """For the first `count` entries, of which the others are the ones that follow."""
    if not arrays:  # A model may have no attention left.
        return np.zeros(count, np.float32)
    shortness = np.concatenate([-_standard(np.linalg.norm(keys[:count], axis=-1)) for keys in arrays[::2]], 1)
    novelty = np.concatenate([-_likeness(values, count) for values in arrays[1::2]], 1)
    own = _standard(shortness.mean(1)) + _standard(novelty.mean(1))
    is_near = abs(np.arange(count) - np.arange(count)[:, None]) <= min(_NEIGHBOURS, count // 8)
    return (is_near * own).sum(1) / is_near.sum(1)


def _likeness(values: Floats, count: int) -> Floats:
    """For each of the first entries and each head, the highest cosine with one of the others."""
    units = (values / (np.linalg.norm(values, axis=-1, keepdims=True) + _TINY)).swapaxes(0, 1)
    return (units[:, :count] @ units[:, count:].swapaxes(1, 2)).max(-1).T


def _standard(scores: Floats) -> Floats:
    return (scores - scores.mean(0)) / (scores.std(0) + _TINY)
