"""Finds the longest earlier match of the sequence's suffix, and proposes the token that followed it.

This is prompt lookup (Saxena, 2023) with the longest match, as in SAM-Decoding (Hu et al., 2024). Tokens are kept as
the characters of a string, since searching one is faster than maintaining an index in Python.
"""

import math
from typing import Self

from infopt.runtime.executor import Executor, Floats
from infopt.runtime.speculation.drafter import Drafter, Evidence, Path, Proposal, Target

_LENGTHS = (1, 2, 3, 4, 6, 9, 14)
_OCCURRENCES = 2


class Lookup(Drafter):
    name = "lookup"

    def __init__(self, executor: Executor | None = None) -> None:
        """With an encoder-decoder's `executor`, it also looks in each sequence's source."""
        self._executor = executor
        self.reset()

    @classmethod
    def create(cls, target: Target) -> Self:
        return cls(target.executor)

    def reset(self) -> None:
        self._known: dict[int, tuple[list[int], int, str]] = {}
        """By slot: the sequence, how many of its tokens have been converted, and their string after any source's."""
        self._text = ""

    def begin(self, tokens: list[int], hidden: Floats, slot: int) -> None:
        sequence, count, text = self._known.get(slot, (None, 0, ""))
        if tokens is not sequence:
            source = self._executor.source(slot) if self._executor else None
            count, text = 0, "".join(map(chr, source.ids)) if source else ""
        self._text = text + "".join(map(chr, tokens[count:]))
        self._known[slot] = (tokens, len(tokens), self._text)

    def propose(self, path: Path) -> list[Proposal]:
        text = self._text + "".join(map(chr, path))
        matched, after = 0, len(text) - 1
        for length in _LENGTHS:
            if length > after or (start := text.rfind(text[-length:], 0, after)) < 0:
                break
            matched, after = length, start + length
        proposals: list[Proposal] = []
        while matched and after >= matched and len(proposals) < _OCCURRENCES:
            proposals.append((ord(text[after]), (matched, len(proposals))))
            after = text.rfind(text[-matched:], 0, after - 1) + matched  # Less than `matched` if there is none.
        return proposals

    def prior(self, evidence: Evidence) -> float:
        matched, occurrence = evidence
        return 0.8 if occurrence else 1.5 + 1.05 * math.log(matched)
