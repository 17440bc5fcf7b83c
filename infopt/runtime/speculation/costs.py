"""Learns what a step of each size costs on this machine by timing ordinary decode steps.

A step's log time is a level, which drifts with the machine's load and the context's length, plus its size's log cost.
A Kalman filter follows both. Sizes start out correlated, so timing one size updates them all.

With routed experts, a step also costs what the experts that it wakes take to read. That part is counted, not timed: it
is taken out of each timing, and its running mean for the size is put back into the prediction.
"""

import math

import numpy as np
from numpy.typing import NDArray

from infopt.ir.signature import Routing

SIZES = (1, 2, 3, 4, 6, 8, 12, 16)
"""Drafts in a step, plus one."""

_NOISE, _DRIFT = 0.08, 0.04
"""Standard deviations: of one timing, and of the level from step to step."""
_FADING = 0.0002
"""Each step takes the costs this much back toward the prior, so that no size is ruled out for good."""

_SLOPE = 0.17
"""The prior for what each further token adds to a one-token step."""
_RANKS = np.arange(len(SIZES))
_FOLLOWING = 0.1
"""How far one step's count of woken experts moves the mean."""


class _Reads:
    """The bytes that a step of each size is expected to read."""

    def __init__(self, routing: Routing, sequences: int) -> None:
        self._routing = routing
        self._independent = np.array([routing.woken(sequences + size - 1) for size in SIZES])
        self._overlap = 0.0
        """The share of the drafts' experts, beyond chance, that other tokens have woken already."""

    @property
    def expected(self) -> NDArray[np.float64]:
        return self._routing.dense + self._independent - self._overlap * (self._independent - self._independent[0])

    def count(self, rank: int, expert_bytes: int | None) -> float:
        """Learn from a step, and return all that it read."""
        if expert_bytes is None:
            return float(self.expected[rank])
        if (extra := self._independent[rank] - self._independent[0]) > 0.01 * self._routing.chosen:
            seen = min(max((self._independent[rank] - expert_bytes) / extra, 0), 1)
            self._overlap += _FOLLOWING * (seen - self._overlap)
        return self._routing.dense + expert_bytes


class StepCosts:
    def __init__(self, sequences: int = 1, routing: Routing | None = None) -> None:
        self._reads = routing and _Reads(routing, sequences)
        # A plain step's log cost is zero, so the first entry of the state is the level instead.
        slope = _SLOPE / (1 + _SLOPE * (sequences - 1))
        arithmetic = np.log(1 + slope * (np.array(SIZES) - 1))
        reading = np.log(self._relative_reads())  # Whichever takes longer hides much of the other.
        self._prior = prior = np.logaddexp(2 * arithmetic, np.log(np.expm1(2 * reading) + 1e-30)) / 2 - reading
        bumps = (0.1 * slope / _SLOPE) ** 2 * np.minimum.outer(_RANKS, _RANKS)
        self._prior_covariance = 0.5**2 * np.outer(arithmetic, arithmetic) + bumps
        self._state, self._covariance = prior.copy(), self._prior_covariance.copy()
        self._covariance[0, 0] = 1e4
        self.measured = False
        self._publish()

    def measure(self, size: int, seconds: float, expert_bytes: int | None = None) -> None:
        state, covariance, rank = self._state, self._covariance, SIZES.index(size)
        if self._reads:
            seconds *= self._reads.expected[0] / self._reads.count(rank, expert_bytes)
        state[1:] += _FADING * (self._prior[1:] - state[1:])
        covariance += _FADING * (self._prior_covariance - covariance)
        covariance[0, 0] += _DRIFT**2
        observation = np.zeros(len(SIZES))
        observation[0] = observation[rank] = 1
        cross_covariance = covariance @ observation
        variance = float(cross_covariance @ observation) + _NOISE**2
        innovation = math.log(seconds) - float(state @ observation)
        if (excess := innovation**2 / 9 - variance) > 0:  # Past three deviations, the level has jumped.
            covariance[0, 0] += 9 * excess
            cross_covariance[0], variance = cross_covariance[0] + 9 * excess, variance + 9 * excess
        state += cross_covariance * (innovation / variance)
        covariance -= cross_covariance[:, None] * cross_covariance / variance
        self.measured = True
        self._publish()

    def _relative_reads(self) -> NDArray[np.float64]:
        return self._reads.expected / self._reads.expected[0] if self._reads else np.ones(len(SIZES))

    def _publish(self) -> None:
        level, *logs = (self._state + np.log(self._relative_reads()) if self._reads else self._state).tolist()
        self.plain_seconds = math.exp(level)
        """What a step without drafts takes at present."""
        self.relative = dict(zip(SIZES, map(math.exp, [0, *logs]), strict=True))
        """Each size's time over that."""
        self.errors = dict(zip(SIZES, map(math.sqrt, [0, *self._covariance.diagonal().tolist()[1:]]), strict=True))
        """The relative standard error of each of those."""
