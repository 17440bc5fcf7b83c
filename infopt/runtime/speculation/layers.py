"""Self-speculation with the graph that `draft-layers` added: the model without some sublayers, on its own cache."""

from typing import Self

from infopt.errors import NumericalError
from infopt.runtime.executor import Executor, Floats, Span
from infopt.runtime.speculation.drafter import DRAFT_TOP_K, Drafter, Evidence, Path, Proposal, Target, top_predictions

LAYERS = "layers"
"""The name of that graph."""


class Layers(Drafter):
    """It appends cache entries to the sequence's slot. The speculator truncates them before it verifies."""

    name = "layers"
    is_costly = True

    def __init__(self, executor: Executor) -> None:
        self._executor = executor
        self.reset()

    @classmethod
    def create(cls, target: Target) -> Self | None:
        return cls(target.executor) if LAYERS in target.executor.signature.graphs else None

    def reset(self) -> None:
        self._slot = self._verified = self._root = 0
        self._drafted: Path = ()

    def begin(self, tokens: list[int], hidden: Floats, slot: int) -> None:
        self._slot, self._verified, self._root, self._drafted = slot, self._executor.length(slot), tokens[-1], ()

    def propose(self, path: Path) -> list[Proposal]:
        tokens = (self._root, *path)
        shared = max(length for length in range(len(tokens)) if tokens[:length] == self._drafted[:length])
        self._executor.truncate(self._slot, self._verified + shared)
        self._drafted = tokens
        try:
            result = self._executor.step([Span(self._slot, tokens[shared:])], DRAFT_TOP_K, LAYERS)
        except NumericalError as error:
            raise NumericalError("The draft layers computed NaN or infinite logits. Turn speculation off.") from error
        return [(token, (int(9.99 * share),)) for token, share in top_predictions(result)[0]]

    def prior(self, evidence: Evidence) -> float:
        (tenths,) = evidence
        return 2.0 + 0.4 * tenths
