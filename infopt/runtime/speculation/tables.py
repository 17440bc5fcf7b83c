"""What `draft-heads` stores beside its graph, and the drafter that reads the contexts there."""

from bisect import bisect_left
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from infopt.runtime.executor import Floats
from infopt.runtime.speculation.drafter import Drafter, Guess, Kind, Path

LONGEST_CONTEXT = 3
_TOKEN_BITS = 21


def longer_key(key: Any, length: int, earlier: Any) -> Any:
    """The key of a context of `length` tokens with one more put before it. The empty context's key is 0."""
    return key + ((earlier + 1) << (_TOKEN_BITS * length))


@dataclass(frozen=True)
class DraftTables:
    vocabulary: NDArray[np.int32]
    """The token that each of the head's logits stands for."""
    contexts: NDArray[np.int64]
    """Keys, in rising order. The rest have a row for each."""
    counts: NDArray[np.uint8]
    """How often the context was seen, up to 255."""
    tokens: NDArray[np.int32]
    """The likeliest to follow it, in falling order."""
    percents: NDArray[np.uint8]
    """Their mean probabilities. A place with no token has 0."""


class Phrases(Drafter):
    """Guesses what the model predicted after the same last few tokens while it was compiled."""

    name = "phrases"

    def __init__(self, tables: DraftTables) -> None:
        # Single items come from a memoryview several times quicker than from an array.
        self._contexts, self._counts = tables.contexts.data, tables.counts.data
        self._tokens, self._percents = tables.tokens.data, tables.percents.data
        self._places = range(tables.tokens.shape[1])
        self.reset()

    def reset(self) -> None:
        self._end: Path = ()

    def begin(self, tokens: list[int], hidden: Floats, slot: int) -> None:
        self._end = tuple(tokens[-LONGEST_CONTEXT:])

    def guess(self, path: Path) -> list[Guess]:
        key = matched = row = 0
        for token in (self._end + path)[: -LONGEST_CONTEXT - 1 : -1]:
            index = bisect_left(self._contexts, key := longer_key(key, matched, token))
            if index == len(self._contexts) or self._contexts[index] != key:
                break
            matched, row = matched + 1, index
        if not matched:
            return []
        is_common = self._counts[row] > 2
        found = ((self._tokens[row, place], self._percents[row, place]) for place in self._places)
        return [(token, (matched, is_common, min(percent // 20, 4))) for token, percent in found if percent]

    def trust(self, kind: Kind) -> float:
        _, is_common, fifths = kind
        return 0.3 + (0.3 if is_common else 0.15) * fifths
