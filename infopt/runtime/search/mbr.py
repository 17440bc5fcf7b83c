"""Minimum Bayes risk decoding: the attempt that is most like the others, for texts that have no one answer.

Likeness is the cosine between counts of token n-grams. So each text is compared once with the sum of all, rather than
with each of the others (reference aggregation, Vamvas and Sennrich, 2024).
"""

import math
from collections import Counter, defaultdict

from infopt.runtime.search.branches import Branches, Waiting
from infopt.runtime.search.strategy import Ranked, Strategy

_LONGEST_NGRAM = 3


class MinimumBayesRisk(Strategy):
    name = "mbr"

    def run(self, branches: Branches) -> Waiting[list[Ranked]]:
        yield from branches.extend(branches.roots, max(branch.room for branch in branches.roots))
        vectors = {branch: _unit_vector(branch.tokens[branch.prompt_length :]) for branch in branches.roots}
        total, others = defaultdict[tuple[int, ...], float](float), max(len(vectors) - 1, 1)
        for vector in vectors.values():
            for ngram, value in vector.items():
                total[ngram] += value
        scores = {
            branch: sum(value * (total[ngram] - value) for ngram, value in vector.items()) / others
            for branch, vector in vectors.items()
        }
        read = self.reader()
        return [Ranked(branch, read(branch), scores[branch]) for branch in sorted(scores, key=lambda x: -scores[x])]


def _unit_vector(tokens: list[int]) -> dict[tuple[int, ...], float]:
    sizes = range(1, _LONGEST_NGRAM + 1)
    counts = Counter(tuple(tokens[start : start + n]) for n in sizes for start in range(len(tokens) - n + 1))
    length = math.hypot(*counts.values())
    return {ngram: count / length for ngram, count in counts.items()}
