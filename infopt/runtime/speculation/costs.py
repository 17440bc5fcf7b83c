"""Learns what a step of each size costs on this machine from the steps that decoding takes anyway.

A step's log time is a level, which drifts with the machine's load and the context's length, plus its size's log cost.
A Kalman filter follows both. Sizes start out correlated, so timing one says something of all.
"""

import math

import numpy as np

SIZES = (1, 2, 3, 4, 6, 8, 12, 16)
"""Drafts in a step, plus one."""

_NOISE, _DRIFT = 0.08, 0.04
"""Standard deviations: of one timing, and of the level from step to step."""
_FADING = 0.0002
"""Each step takes the costs this much back toward the first guess, so that no size is ruled out for good."""

_SLOPE = 0.17
"""A first guess at what each further token adds to a one-token step."""
_RANKS = np.arange(len(SIZES))


class StepCosts:
    def __init__(self, sequences: int = 1) -> None:
        # A plain step's log cost is zero, so the first entry of the state is the level instead.
        slope = _SLOPE / (1 + _SLOPE * (sequences - 1))
        self._guess = guess = np.log(1 + slope * (np.array(SIZES) - 1))
        bumps = (0.1 * slope / _SLOPE) ** 2 * np.minimum.outer(_RANKS, _RANKS)
        self._guess_covariance = 0.5**2 * np.outer(guess, guess) + bumps
        self._state, self._covariance = guess.copy(), self._guess_covariance.copy()
        self._covariance[0, 0] = 1e4
        self.measured = False
        self._publish()

    def measure(self, size: int, seconds: float) -> None:
        state, covariance, rank = self._state, self._covariance, SIZES.index(size)
        state[1:] += _FADING * (self._guess[1:] - state[1:])
        covariance += _FADING * (self._guess_covariance - covariance)
        covariance[0, 0] += _DRIFT**2
        reading = np.zeros(len(SIZES))
        reading[0] = reading[rank] = 1
        links = covariance @ reading
        variance = float(links @ reading) + _NOISE**2
        surprise = math.log(seconds) - float(state @ reading)
        if (excess := surprise**2 / 9 - variance) > 0:  # Past three deviations, the level has jumped.
            covariance[0, 0] += 9 * excess
            links[0], variance = links[0] + 9 * excess, variance + 9 * excess
        state += links * (surprise / variance)
        covariance -= links[:, None] * links / variance
        self.measured = True
        self._publish()

    def _publish(self) -> None:
        level, *logs = self._state.tolist()
        self.plain_seconds = math.exp(level)
        """What a step without drafts takes at present."""
        self.relative = dict(zip(SIZES, map(math.exp, [0, *logs]), strict=True))
        """Each size's time over that."""
        self.doubts = dict(zip(SIZES, map(math.sqrt, [0, *self._covariance.diagonal().tolist()[1:]]), strict=True))
        """The relative standard error of each of those."""
