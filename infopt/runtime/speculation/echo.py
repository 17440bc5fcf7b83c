"""Guesses that what would have followed a rejected token also follows the one that was chosen in its place.

The last step computed that anyway. Jacobi decoding rests on the same hope (Santilli et al., 2023).
"""

from collections.abc import Sequence

from infopt.runtime.executor import Floats
from infopt.runtime.speculation.drafter import Drafter, Guess, Kind, Path, Prediction


class Echo(Drafter):
    name = "echo"

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._tokens: list[int] = []
        self._length = 0
        self._predictions: dict[Path, Prediction] = {}
        self._guesses: dict[Path, list[Guess]] = {}

    def begin(self, tokens: list[int], hidden: Floats, slot: int) -> None:
        taken = tuple(tokens[self._length :]) if tokens is self._tokens else ()
        self._tokens, self._length, self._guesses = tokens, len(tokens), {}
        if taken and taken[:-1] in self._predictions:
            fork, rivals = len(taken) - 1, dict(self._predictions[taken[:-1]])
            for path, prediction in self._predictions.items():
                if len(path) > fork and path[:fork] == taken[:-1]:
                    kinds = ((token, (path[fork] in rivals, int(2.99 * share))) for token, share in prediction[:2])
                    self._guesses.setdefault(path[fork + 1 :], []).extend(kinds)
        self._predictions = {}

    def guess(self, path: Path) -> list[Guess]:
        return self._guesses.get(path, [])

    def trust(self, kind: Kind) -> float:
        was_likely, thirds = kind
        return 0.5 + 0.5 * was_likely + 0.7 * thirds

    def observe(self, paths: Sequence[Path], predictions: Sequence[Prediction]) -> None:
        self._predictions = dict(zip(paths, predictions, strict=True))
