"""Drafts with an imported head that attends to the whole sequence: EAGLE-3, or a multi-token prediction layer.

The head's entry for a token is made of the model's features there and of the next token. It lies in the sequence's own
slot, in a layer beside the model's, so it is shared and freed with that. An entry that the head never wrote, as in a
prefix from a request without drafts, holds stale numbers. They cost accuracy and nothing else.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from infopt.ir.draft_tables import DraftTables
from infopt.runtime.executor import MAX_STEP_TOKENS, Executor, Floats, Span
from infopt.runtime.speculation.drafter import Path, Proposal, Target
from infopt.runtime.speculation.head import GraphDrafter

EAGLE = "eagle"
"""The name of that graph."""

_MOST_UNREAD = 32


@dataclass(frozen=True)
class _Unread:
    """The features of a slot's entries up to `end`, for which the head has yet to write its own."""

    tokens: list[int]
    end: int
    features: Floats


class Eagle(GraphDrafter):
    name = "eagle"

    def __init__(self, executor: Executor, tables: DraftTables) -> None:
        super().__init__(executor, tables)
        self.reset()

    @classmethod
    def create(cls, target: Target) -> Self | None:
        return cls._if_present(target, EAGLE)

    def reset(self) -> None:
        self._unread: dict[int, _Unread] = {}
        self._tokens: list[int] = []
        self._slot = self._verified = 0
        self._states: dict[Path, Floats] = {}
        """What stands in for the features of each path's last token."""

    def read_features(self, tokens: list[int], slot: int, features: Floats) -> None:
        end = self._executor.length(slot)
        if len(earlier := self._take_unread(tokens, slot, end - len(features))):
            features = np.concatenate([earlier, features])
        while len(features) > _MOST_UNREAD:  # The last must wait for its next token.
            first, count = end - len(features), min(len(features) - 1, MAX_STEP_TOKENS)
            following = tokens[first + 1 : first + 1 + count]
            self._step(EAGLE, Span(slot, following, (), states=features[:count], rewinds=len(features)))
            features = features[count:]
        self._unread[slot] = _Unread(tokens, end, features)

    def begin(self, tokens: list[int], hidden: Floats, slot: int) -> None:
        self._tokens, self._slot, self._states = tokens, slot, {}
        self._verified = self._executor.length(slot)

    def propose(self, path: Path) -> list[Proposal]:
        if path and path[:-1] not in self._states:
            self.propose(path[:-1])
        if not (span := self._draft(path) if path else self._root()):
            return []
        self._states[path], proposals = self._guess(EAGLE, span)
        return proposals

    def _root(self) -> Span | None:
        features = self._take_unread(self._tokens, self._slot, self._verified)
        count = len(features)
        return self._span(self._tokens[-count:], features, self._verified - count) if count else None

    def _draft(self, path: Path) -> Span | None:
        """The whole path runs again, since its entries lie past the slot's end and are not kept."""
        if path[:-1] not in self._states:
            return None
        states = np.concatenate([self._states[path[:length]] for length in range(len(path))])
        return self._span(path, states, self._verified)

    def _span(self, tokens: Sequence[int], states: Floats, first: int) -> Span:
        """From that entry on. Another drafter may have made the slot longer."""
        return Span(self._slot, tokens, states=states, rewinds=self._executor.length(self._slot) - first)

    def _take_unread(self, tokens: list[int], slot: int, end: int) -> Floats:
        unread = self._unread.pop(slot, None)
        is_current = unread and unread.tokens is tokens and unread.end == end
        return unread.features if unread and is_current else np.zeros(0, np.float32)
