"""Looks up the last few tokens in the n-gram table that `draft-heads` stored."""

from bisect import bisect_left
from typing import Self

from infopt.ir.draft_tables import LONGEST_CONTEXT, DraftTables, longer_key
from infopt.runtime.executor import Floats
from infopt.runtime.speculation.drafter import Drafter, Evidence, Path, Proposal, Target


class Phrases(Drafter):
    """Proposes what the model predicted after the same last few tokens while it was compiled."""

    name = "phrases"

    def __init__(self, tables: DraftTables) -> None:
        # Single items come from a memoryview several times quicker than from an array.
        self._contexts, self._counts = tables.contexts.data, tables.counts.data
        self._tokens, self._percents = tables.tokens.data, tables.percents.data
        self._columns = range(tables.tokens.shape[1])
        self.reset()

    @classmethod
    def create(cls, target: Target) -> Self | None:
        tables = target.draft_tables
        return cls(tables) if tables and len(tables.contexts) else None

    def reset(self) -> None:
        self._end: Path = ()

    def begin(self, tokens: list[int], hidden: Floats, slot: int) -> None:
        self._end = tuple(tokens[-LONGEST_CONTEXT:])

    def propose(self, path: Path) -> list[Proposal]:
        key = matched = row = 0
        for token in (self._end + path)[: -LONGEST_CONTEXT - 1 : -1]:
            index = bisect_left(self._contexts, key := longer_key(key, matched, token))
            if index == len(self._contexts) or self._contexts[index] != key:
                break
            matched, row = matched + 1, index
        if not matched:
            return []
        is_common = self._counts[row] > 2
        found = ((self._tokens[row, column], self._percents[row, column]) for column in self._columns)
        return [(token, (matched, is_common, min(percent // 20, 4))) for token, percent in found if percent]

    def prior(self, evidence: Evidence) -> float:
        _, is_common, fifths = evidence
        return 0.3 + (0.3 if is_common else 0.15) * fifths
