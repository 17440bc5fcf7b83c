"""Tells where there is nothing to hear. Whisper makes up words there, and may lose those that follow a long pause."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from infopt.runtime.executor import Floats
from infopt.runtime.speech.features import SAMPLE_RATE

_MOMENT, _SECOND = SAMPLE_RATE // 10, 10
"""In samples, and in moments."""
_QUIET = -60
"""In decibels of full scale. The loudest moments of even faint speech lie above it."""
_LOUDEST_NOISE, _STEADY = -30, 3
"""A second that stays below the first, and varies by less than the second, is a hiss or a hum."""
_MARGIN = 2
"""Moments that are kept before a sound."""


def is_silent(samples: Floats) -> bool:
    return bool((_levels(samples) < _QUIET).all())


def leading_pause(samples: Floats) -> int:
    """How many of the first samples can be skipped: none unless they last a second, or are all that there is."""
    levels = _levels(samples)
    is_sound = levels >= _QUIET
    if len(levels) >= _SECOND:
        seconds = sliding_window_view(levels, _SECOND)
        is_noise = (np.ptp(seconds, axis=1) < _STEADY) & (seconds.max(1) < _LOUDEST_NOISE)
        is_sound &= np.convolve(is_noise, np.ones(_SECOND)) == 0
    if not len(starts := np.flatnonzero(is_sound[:-1] & is_sound[1:])):  # A lone moment is a click, or a noise's edge.
        return len(samples)
    return (int(starts[0]) - _MARGIN) * _MOMENT if starts[0] >= _SECOND else 0


def _levels(samples: Floats) -> Floats:
    moments = np.pad(samples, (0, -len(samples) % _MOMENT)).reshape(-1, _MOMENT)
    return 10 * np.log10(moments.var(1) + 1e-12)
