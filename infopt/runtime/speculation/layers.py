"""Guesses with the graph that `draft-layers` added: the model less some sublayers, on the model's own cache."""

from infopt.errors import NumericalError
from infopt.runtime.executor import Executor, Floats, Span
from infopt.runtime.speculation.drafter import CANDIDATES, Drafter, Guess, Kind, Path, likeliest

LAYERS = "layers"
"""The name of that graph."""


class Layers(Drafter):
    """It leaves its entries at the end of the sequence's slot, for the speculator to cut off before it verifies."""

    name = "layers"
    is_costly = True

    def __init__(self, executor: Executor) -> None:
        self._executor = executor
        self.reset()

    def reset(self) -> None:
        self._slot = self._verified = self._root = 0
        self._drafted: Path = ()

    def begin(self, tokens: list[int], hidden: Floats, slot: int) -> None:
        self._slot, self._verified, self._root, self._drafted = slot, self._executor.length(slot), tokens[-1], ()

    def guess(self, path: Path) -> list[Guess]:
        tokens = (self._root, *path)
        shared = max(length for length in range(len(tokens)) if tokens[:length] == self._drafted[:length])
        self._executor.truncate(self._slot, self._verified + shared)
        self._drafted = tokens
        try:
            result = self._executor.step([Span(self._slot, tokens[shared:])], CANDIDATES, LAYERS)
        except NumericalError as error:
            raise NumericalError("The draft layers computed NaN or infinite logits. Turn speculation off.") from error
        return [(token, (int(9.99 * share),)) for token, share in likeliest(result)[0]]

    def trust(self, kind: Kind) -> float:
        (tenths,) = kind
        return 2.0 + 0.4 * tenths
