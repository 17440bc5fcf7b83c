"""What a drafter is."""

import math
from abc import ABC, abstractmethod
from typing import ClassVar

import numpy as np

from infopt.runtime.executor import Floats, Result

CANDIDATES = 4
"""How many of a model's likeliest tokens are worth a guess."""

Path = tuple[int, ...]
"""Drafted tokens that follow the sequence."""

Kind = tuple[int, ...]
Guess = tuple[int, Kind]
"""A token, and the kind of evidence for it. The runtime learns how often each kind is right, so kinds must be few."""

Prediction = list[tuple[int, float]]
"""The likeliest tokens in falling order, with probabilities that are shared out among those alone."""


class Drafter(ABC):
    name: ClassVar[str]
    is_costly: ClassVar[bool] = False
    """A costly drafter is asked only where its guess is likely to repay its time."""
    holds_one_sequence: ClassVar[bool] = False
    """A costly one that would have to read each sequence of a batch anew at every step is not asked in a batch."""

    @abstractmethod
    def begin(self, tokens: list[int], hidden: Floats, slot: int) -> None:
        """The sequence that the next tree continues, and the hidden state from which its last token was chosen.

        A request gives the same list each time, and only appends. The model's cache `slot` holds all but its last.
        In a batch, each sequence has its turn to begin and be guessed at, and then each is observed.
        """

    @abstractmethod
    def guess(self, path: Path) -> list[Guess]:
        """What may follow the sequence and then `path`, best first."""

    @abstractmethod
    def trust(self, kind: Kind) -> float:
        """Until experience says otherwise, how much a guess of this kind adds to its token's log odds."""

    def backlog_seconds(self) -> float:
        """What a costly drafter must spend once, on reading the sequence, before it can guess."""
        return 0

    def observe(self, tokens: list[int], slot: int, predictions: dict[Path, Prediction]) -> None:  # noqa: B027
        """What the model predicted at each node of a sequence's tree, whether that was accepted or not."""

    @abstractmethod
    def reset(self) -> None:
        """Forget every sequence, and all that was learned from them."""


def likeliest(result: Result) -> list[Prediction]:
    """A prediction for each row."""
    if result.token_ids is not None:
        rows = list(zip(result.token_ids[:, :CANDIDATES].tolist(), result.logits[:, :CANDIDATES].tolist(), strict=True))
    else:
        rows = []
        for logits in result.logits:
            near = np.flatnonzero(logits >= logits.max() - 4)  # Much quicker than partitioning the whole row.
            best = near[np.argsort(-logits[near], kind="stable")[:CANDIDATES]]
            rows.append((best.tolist(), logits[best].tolist()))
    return [_normalized(*row) for row in rows]


def _normalized(tokens: list[int], logits: list[float]) -> Prediction:
    weights = [math.exp(logit - logits[0]) for logit in logits]
    total = sum(weights)
    return [(token, weight / total) for token, weight in zip(tokens, weights, strict=True)]
