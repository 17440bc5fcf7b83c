"""Proposes what the model recently predicted after the same last few tokens.

This is Token Recycling (Luo et al., 2024), with contexts of several lengths and a running mean for each. It learns from
rejected nodes as well as accepted ones.
"""

from collections import OrderedDict
from operator import itemgetter

from infopt.runtime.executor import Floats
from infopt.runtime.speculation.drafter import DRAFT_TOP_K, Drafter, Evidence, Path, Prediction, Proposal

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

    def propose(self, path: Path) -> list[Proposal]:
        context = self._end + path
        proposals: list[Proposal] = []
        for length in _LENGTHS:
            if entry := self._table.get(context[-length:]):
                is_repeated = entry[0] > 1
                proposals += [(token, (length, is_repeated, int(4.99 * share))) for token, share in entry[1]]
        return proposals

    def prior(self, evidence: Evidence) -> float:
        _, is_repeated, fifths = evidence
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
    return [pair for pair in sorted(shares.items(), key=itemgetter(1), reverse=True)[:DRAFT_TOP_K] if pair[1] > _LEAST]
