"""Guesses that what would have followed a rejected token also follows the one that was chosen in its place.

The last step computed that anyway. Jacobi decoding rests on the same hope (Santilli et al., 2023).
"""

from infopt.runtime.executor import Floats
from infopt.runtime.speculation.drafter import Drafter, Guess, Kind, Path, Prediction


class Echo(Drafter):
    name = "echo"

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._observed: dict[int, tuple[list[int], int, dict[Path, Prediction]]] = {}
        """By slot: the sequence, its length at its last tree, and what the model made of that tree."""
        self._guesses: dict[Path, list[Guess]] = {}

    def begin(self, tokens: list[int], hidden: Floats, slot: int) -> None:
        sequence, length, predictions = self._observed.pop(slot, (None, 0, {}))
        taken, self._guesses = tuple(tokens[length:]) if tokens is sequence else (), {}
        if taken and taken[:-1] in predictions:
            fork, rivals = len(taken) - 1, dict(predictions[taken[:-1]])
            for path, prediction in predictions.items():
                if len(path) > fork and path[:fork] == taken[:-1]:
                    kinds = ((token, (path[fork] in rivals, int(2.99 * share))) for token, share in prediction[:2])
                    self._guesses.setdefault(path[fork + 1 :], []).extend(kinds)

    def guess(self, path: Path) -> list[Guess]:
        return self._guesses.get(path, [])

    def trust(self, kind: Kind) -> float:
        was_likely, thirds = kind
        return 0.5 + 0.5 * was_likely + 0.7 * thirds

    def observe(self, tokens: list[int], slot: int, predictions: dict[Path, Prediction]) -> None:
        self._observed[slot] = (tokens, len(tokens), predictions)
