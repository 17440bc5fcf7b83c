"""Guesses what the model has lately predicted after the same last few tokens.

This is Token Recycling (Luo et al., 2024), with contexts of several lengths and a running mean for each. Rejected nodes
of a tree teach it as much as accepted ones.
"""

from collections import OrderedDict
from operator import itemgetter

from infopt.runtime.executor import Floats
from infopt.runtime.speculation.drafter import CANDIDATES, Drafter, Guess, Kind, Path, Prediction

MAX_CONTEXTS = 2**16
"""About 45 MB. Past that, the contexts seen longest ago are dropped."""
_LENGTHS = (3, 2, 1)
_MEMORY = 8
"""Roughly how many predictions a context's mean covers."""
_LEAST = 0.04


class Recycling(Drafter):
    name = "recycling"

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._table: OrderedDict[Path, tuple[int, Prediction]] = OrderedDict()
        self._end: Path = ()

    def begin(self, tokens: list[int], hidden: Floats, slot: int) -> None:
        self._end = tuple(tokens[-_LENGTHS[0] :])

    def guess(self, path: Path) -> list[Guess]:
        context = self._end + path
        guesses: list[Guess] = []
        for length in _LENGTHS:
            if entry := self._table.get(context[-length:]):
                is_repeated = entry[0] > 1
                guesses += [(token, (length, is_repeated, int(4.99 * share))) for token, share in entry[1]]
        return guesses

    def trust(self, kind: Kind) -> float:
        _, is_repeated, fifths = kind
        return 0.4 + (0.25 if is_repeated else 0.1) * fifths

    def observe(self, tokens: list[int], slot: int, predictions: dict[Path, Prediction]) -> None:
        end = tuple(tokens[-_LENGTHS[0] :])
        for path, prediction in predictions.items():
            context, likely = end + path, [pair for pair in prediction if pair[1] > _LEAST]
            for length in _LENGTHS:
                count, mean = self._table.pop(key := context[-length:], (0, []))
                self._table[key] = (min(count + 1, _MEMORY), _blend(mean, likely, 1 / (count + 1)) if count else likely)
        while len(self._table) > MAX_CONTEXTS:
            self._table.popitem(last=False)


def _blend(old: Prediction, new: Prediction, weight: float) -> Prediction:
    shares = {token: (1 - weight) * share for token, share in old}
    for token, share in new:
        shares[token] = shares.get(token, 0) + weight * share
    return [pair for pair in sorted(shares.items(), key=itemgetter(1), reverse=True)[:CANDIDATES] if pair[1] > _LEAST]
