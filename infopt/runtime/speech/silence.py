"""Tells where there is nothing to hear. Whisper makes up words for such audio, and is often sure of them."""

from infopt.runtime.executor import Floats
from infopt.runtime.speech.features import SAMPLES_PER_TOKEN

_QUIET_DECIBELS = -60
"""Of full scale. The loudest moments of even faint speech lie above it."""


def is_silent(samples: Floats) -> bool:
    moments = samples[: len(samples) // SAMPLES_PER_TOKEN * SAMPLES_PER_TOKEN].reshape(-1, SAMPLES_PER_TOKEN)
    return bool(moments.var(1).max(initial=0) < 10 ** (_QUIET_DECIBELS / 10))
