"""Whisper's log-mel features (Radford et al., 2022), and the frames of them that its compiled encoder reads."""

from functools import cache

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from infopt.runtime.executor import Floats

SAMPLE_RATE = 16_000
STRIDE = 2
"""Columns of the spectrogram for each token of the encoder."""
COLUMNS_PER_FRAME = 5
"""Those that a token's two convolutions reach."""
_FFT, _HOP = 400, 160
SAMPLES_PER_TOKEN = STRIDE * _HOP
"""Also the step from one timestamp to the next."""

_DECADES = 8
"""Of power, from the greatest down to the least that is told apart."""
_LINEAR_HERTZ, _LINEAR_MELS, _MELS_PER_LOG = 1000, 15, 27 / np.log(6.4)
"""Slaney's mel scale is linear up to here, and logarithmic above."""


def log_mel(samples: Floats, bins: int, tokens: int) -> Floats:
    """`[bins, columns]`, for the samples padded with silence to fill a window of so many `tokens`."""
    padded = np.pad(np.pad(samples, (0, tokens * SAMPLES_PER_TOKEN - len(samples))), _FFT // 2, "reflect")
    heard = min(STRIDE * tokens, (len(samples) + _FFT) // _HOP)  # The later columns have no power.
    spectra = np.fft.rfft(sliding_window_view(padded, _FFT)[::_HOP][:heard] * _hann_window())
    power, decades = spectra.real**2 + spectra.imag**2, np.zeros((STRIDE * tokens, bins), np.float32)
    for column, (first, weights) in enumerate(_mel_filters(bins)):  # A matmul would wake the threads of NumPy's BLAS.
        decades[:heard, column] = (power[:, first : first + len(weights)] * weights).sum(1)
    decades = np.log10(np.maximum(decades, 1e-10))
    return (np.maximum(decades, decades.max() - _DECADES).T + 4) / 4


def framed(features: Floats) -> Floats:
    """A row for each token, with its columns one after another."""
    padded = np.pad(features.T, ((COLUMNS_PER_FRAME // 2,) * 2, (0, 0)))
    frames = sliding_window_view(padded, COLUMNS_PER_FRAME, axis=0)[::STRIDE]
    return frames.transpose(0, 2, 1).reshape(len(frames), -1).copy()


def unframed(frames: Floats) -> Floats:
    own = frames.reshape(len(frames), COLUMNS_PER_FRAME, -1)[:, COLUMNS_PER_FRAME // 2 :][:, :STRIDE]
    return own.reshape(STRIDE * len(frames), -1).T


@cache
def _hann_window() -> Floats:
    return np.hanning(_FFT + 1)[:-1].astype(np.float32)


@cache
def _mel_filters(bins: int) -> list[tuple[int, Floats]]:
    """Triangles of equal area, each with the first frequency that it covers."""
    mels = np.linspace(0, _LINEAR_MELS + np.log(SAMPLE_RATE / 2 / _LINEAR_HERTZ) * _MELS_PER_LOG, bins + 2)
    edges = _LINEAR_HERTZ * np.where(
        mels < _LINEAR_MELS, mels / _LINEAR_MELS, np.exp((mels - _LINEAR_MELS) / _MELS_PER_LOG)
    )
    filters = []
    for low, middle, high in sliding_window_view(edges, 3):
        weights = np.interp(np.fft.rfftfreq(_FFT, 1 / SAMPLE_RATE), [low, middle, high], [0, 2 / (high - low), 0])
        filters.append((int(weights.astype(bool).argmax()), np.trim_zeros(weights).astype(np.float32)))
    return filters
