"""Decides how large a tree is worth verifying (Sequoia, Chen et al., 2024; SmartSpec, Liu et al., 2024).

A node is worth its probability in tokens. Time is worth the tokens that decoding has lately made in it. The best size
has the most of the first, less the second, and that is no drafting at all when guesses are poor or large steps dear.
"""

import itertools
import math
from collections.abc import Sequence

from infopt.runtime.speculation.costs import SIZES, StepCosts

_DOUBTFUL = 0.08
_LONGEST_RUN = 4
"""Steps of one doubtful size after which a plain step is taken, since only a change of size shows what it costs."""
_PLAIN_STRIDE = 8


class Controller:
    def __init__(self) -> None:
        self.costs = StepCosts()
        self._tokens, self._cost = 1.2, 1.0
        """Running means for a step. Its cost is relative to a plain step's."""
        self._size = self._run = 0
        self._unmeasured = 0.0
        self._set_prices()

    @property
    def token_seconds(self) -> float:
        """What a token has lately taken, drafting included."""
        return self.costs.plain_seconds * self._cost / self._tokens

    def least_probability(self, size: int) -> float:
        """Nodes less likely than this cannot pay for growing a tree past `size`."""
        start, prices = max(each for each in SIZES if each <= size), self._prices
        return min(((prices[end] - prices[start]) / (end - start) for end in SIZES if end > size), default=math.inf)

    def best_size(self, probabilities: Sequence[float]) -> int:
        """How many of these nodes to verify, counting from the first."""
        if self._run >= _LONGEST_RUN and self.costs.doubts[self._size] > _DOUBTFUL:
            return 1
        gains = list(itertools.accumulate(probabilities))
        return max((size for size in SIZES if size <= len(gains)), key=lambda n: gains[n - 1] - self._prices[n])

    def record(self, size: int, tokens: int, drafting_seconds: float, seconds: float) -> None:
        self._size, self._run = size, 1 + self._run * (size == self._size)
        # The filter takes 1% of a small model's step. A run of plain steps needs it only now and then, and at its end.
        if size == 1 and self._run % _PLAIN_STRIDE != 1:
            self._unmeasured = seconds
        else:
            if size > 1 and self._unmeasured:
                self.costs.measure(1, self._unmeasured)
            self.costs.measure(size, seconds)
            self._unmeasured = 0
            self._set_prices()
        self._tokens += 0.02 * (tokens - self._tokens)
        drafting = min(drafting_seconds / self.costs.plain_seconds, 2)  # More is a draft model reading the prompt.
        self._cost += 0.02 * (self.costs.relative[size] + drafting - self._cost)

    def _set_prices(self) -> None:
        """Each size's cost in tokens. A size gets half the benefit of the doubt, so that it is tried."""
        pace, doubts = max(1, self._tokens / self._cost), self.costs.doubts
        self._prices = {size: pace * cost * math.exp(-doubts[size] / 2) for size, cost in self.costs.relative.items()}
