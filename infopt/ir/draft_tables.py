"""What `draft-heads` stores beside its graph."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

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

    @classmethod
    def without_phrases(cls, vocabulary: NDArray[np.int32]) -> Self:
        rows = np.zeros((0, 1), np.int32), np.zeros((0, 1), np.uint8)
        return cls(vocabulary, np.zeros(0, np.int64), np.zeros(0, np.uint8), *rows)
