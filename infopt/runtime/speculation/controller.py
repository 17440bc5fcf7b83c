"""Decides how many drafts are worth verifying (Sequoia, Chen et al., 2024; SmartSpec, Liu et al., 2024).

A node is worth its probability in tokens. Time is worth the tokens that decoding has lately made in it, or that this
tree promises if those are more. The best size has the most of the first, less the second, and that is no drafting at
all when guesses are poor or large steps dear.

A controller serves one size of batch, and counts tokens for each sequence. A larger batch has less idle arithmetic and
more sequences for a draft to hold up, so drafts must be likelier to pay.
"""

import itertools
import math
from collections.abc import Sequence

from infopt.runtime.speculation.costs import SIZES, StepCosts

_DOUBTFUL = 0.08
_DOUBTFUL_AT_PAR = 0.03
"""The less that drafting gains, the more exactly its cost must be known to tell it from a loss."""
_MARGIN = 0.03
"""What drafting must win by. The guesses that look best are more often overrated than underrated."""
_LONGEST_RUN = 4
"""Steps of one doubtful size after which a plain step is taken, since only a change of size shows what it costs."""
_BATCH = 12
"""Timings are filtered this many at a time. A step empties the CPU's caches, so one costs half as much as all."""


class Controller:
    def __init__(self, sequences: int = 1) -> None:
        self.costs, self._sequences = StepCosts(sequences), sequences
        self._tokens, self._cost = 1 + 0.2 / sequences**2, 1.0
        """Running means for a step. Its cost is relative to a plain step's."""
        self._size = self._run = 0
        self._timings: list[tuple[int, float]] = []
        self._set_prices()

    @property
    def token_seconds(self) -> float:
        """What a token has lately taken, drafting included."""
        return self.costs.plain_seconds * self._cost / self._tokens / self._sequences

    def least_probability(self, size: int) -> float:
        """Nodes less likely than this cannot pay for growing a tree past `size`."""
        return self._least[size] * self._sequences

    def best_size(self, probabilities: Sequence[float]) -> int:
        """One more than how many of these drafts to verify, counting from the first."""
        tolerance = min(_DOUBTFUL_AT_PAR + 0.15 * max(self._tokens / self._cost - 1, 0), _DOUBTFUL)
        if self._run >= _LONGEST_RUN and self.costs.doubts[self._size] > tolerance:
            return 1
        gains = list(itertools.accumulate((each / self._sequences for each in probabilities), initial=1))
        sizes, prices = [size for size in SIZES if size <= len(gains)], self._prices
        # Where this tree promises more than usual, so does the text after it, and time is worth that much more.
        markup = max(1, *(gains[size - 1] / prices[size] for size in sizes))
        return max(sizes, key=lambda size: gains[size - 1] - markup * prices[size])

    def record(self, size: int, tokens: int, drafting_seconds: float, seconds: float) -> None:
        self._size, self._run = size, 1 + self._run * (size == self._size)
        self._timings.append((size, seconds))
        if len(self._timings) == _BATCH or self.costs.doubts[size] > _DOUBTFUL or not self.costs.measured:
            for timing in self._timings:
                self.costs.measure(*timing)
            self._timings.clear()
            self._set_prices()
        self._tokens += 0.02 * (tokens / self._sequences - self._tokens)
        drafting = min(drafting_seconds / self.costs.plain_seconds, 2)  # More is a draft model reading the prompt.
        self._cost += 0.02 * (self.costs.relative[size] + drafting - self._cost)

    def _set_prices(self) -> None:
        """Each size's cost in tokens. A size gets half the benefit of the doubt, so that it is tried."""
        pace, doubts = max(1, self._tokens / self._cost), self.costs.doubts
        self._prices = {size: pace * cost * math.exp(-doubts[size] / 2) for size, cost in self.costs.relative.items()}
        self._prices[1] -= _MARGIN
        self._least = {}
        for size in range(1, SIZES[-1] + 1):
            if size in SIZES:
                slopes = ((self._prices[end] - self._prices[size]) / (end - size) for end in SIZES if end > size)
                least = min(slopes, default=math.inf)
            self._least[size] = least
