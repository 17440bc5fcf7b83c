"""Decides how many drafts are worth verifying (Sequoia, Chen et al., 2024; SmartSpec, Liu et al., 2024).

A tree's gain is its expected number of accepted tokens. Its price is the step's time multiplied by the recent decode
rate, or by this tree's expected rate if that is higher. The best size maximizes gain minus price. That means no drafts
when proposals are poor or large steps are slow.

There is one controller for each batch size, and it counts tokens per sequence. A larger batch has less spare compute,
and a draft delays more sequences, so drafts need a higher probability to be verified.
"""

import itertools
import math
from collections.abc import Sequence

from infopt.ir.signature import Routing
from infopt.runtime.speculation.costs import SIZES, StepCosts
from infopt.runtime.speculation.discount import Discount

_MAX_ERROR = 0.08
_MAX_ERROR_AT_BREAK_EVEN = 0.03
"""The largest acceptable standard errors of a step's cost. The tighter one applies when drafting barely gains."""
_MARGIN = 0.03
"""The gain that drafting must exceed, since the best-looking proposals tend to be overestimated."""
_LONGEST_RUN = 4
"""After this many steps of one size with an uncertain cost, a plain step is taken to compare it with."""
_PATIENCE, _LONGEST_REST = 6, 3
"""After that many steps in a row without drafts, the drafters are left out of up to so many steps at a time."""
_IDLE_SHARE = 0.003
"""The share of the time that they may then take to propose. Learning from those steps takes as long again."""
_BATCH = 12
"""Timings are filtered this many at a time. With CPU caches cold after a step, one takes half as long as all."""


class Controller:
    def __init__(self, sequences: int = 1, routing: Routing | None = None) -> None:
        self.costs, self._sequences = StepCosts(sequences, routing), sequences
        self.discount = Discount()
        self._tokens, self._cost = 1 + 0.2 / sequences**2, 1.0
        """Running means for a step. Its cost is relative to a plain step's."""
        self._size = self._run = self._rest = 0
        self._timings: list[tuple[int, float, int | None]] = []
        self._set_prices()

    @property
    def token_seconds(self) -> float:
        """The recent time per token, drafting included."""
        return self.costs.plain_seconds * self._cost / self._tokens / self._sequences

    def take_rest(self) -> bool:
        """Whether to decode this step without the drafters, which have lately had nothing worth verifying."""
        self._rest -= 1
        return self._rest >= 0

    def least_probability(self, size: int) -> float:
        """Nodes less likely than this cannot pay for growing a tree past `size`."""
        return self._least[size] * self._sequences

    def best_size(self, probabilities: Sequence[float]) -> int:
        """One more than how many of these drafts to verify, counting from the first."""
        tolerance = min(_MAX_ERROR_AT_BREAK_EVEN + 0.15 * max(self._tokens / self._cost - 1, 0), _MAX_ERROR)
        if self._run >= _LONGEST_RUN and self.costs.errors[self._size] > tolerance:
            return 1
        gains = list(itertools.accumulate((each / self._sequences for each in probabilities), initial=1))
        sizes, prices = [size for size in SIZES if size <= len(gains)], self._prices
        # If this tree's expected rate is above average, the following text's is too, so time costs more tokens.
        markup = max(1, *(gains[size - 1] / prices[size] for size in sizes))
        return max(sizes, key=lambda size: gains[size - 1] - markup * prices[size])

    def record(
        self, size: int, tokens: int, drafting_seconds: float, seconds: float, expert_bytes: int | None = None
    ) -> None:
        self._size, self._run = size, 1 + self._run * (size == self._size)
        self._timings.append((size, seconds, expert_bytes))
        if len(self._timings) == _BATCH or self.costs.errors[size] > _MAX_ERROR or not self.costs.measured:
            for timing in self._timings:
                self.costs.measure(*timing)
            self._timings.clear()
            self._set_prices()
        self._tokens += 0.02 * (tokens / self._sequences - self._tokens)
        drafting = min(drafting_seconds / self.costs.plain_seconds, 2)  # Anything longer is a draft model's prefill.
        self._cost += 0.02 * (self.costs.relative[size] + drafting - self._cost)
        if size == 1 and self._run >= _PATIENCE:
            self._rest = min(int(drafting / _IDLE_SHARE), _LONGEST_REST)

    def _set_prices(self) -> None:
        """Each size's cost in tokens. It is lowered by half a standard error, so that uncertain sizes are tried."""
        pace, errors = max(1, self._tokens / self._cost), self.costs.errors
        self._prices = {size: pace * cost * math.exp(-errors[size] / 2) for size, cost in self.costs.relative.items()}
        self._prices[1] -= _MARGIN
        self._least = {}
        for size in range(1, SIZES[-1] + 1):
            if size in SIZES:
                slopes = ((self._prices[end] - self._prices[size]) / (end - size) for end in SIZES if end > size)
                least = min(slopes, default=math.inf)
            self._least[size] = least
