"""Reads a recording a block at a time, as mono samples at Whisper's rate."""

import itertools
import logging
import math
import os
from collections.abc import Generator, Iterator
from contextlib import ExitStack
from importlib.util import find_spec
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from infopt.errors import AudioError, UsageError
from infopt.runtime.executor import Floats
from infopt.runtime.speech.features import SAMPLE_RATE
from infopt.support.files import PathLike, user_path

_log = logging.getLogger("infopt")

Audio = PathLike | BinaryIO | NDArray[Any]
"""A file, by its path or open, or mono samples at 16 kHz."""

_CONTAINERS = "aac,ac3,aiff,amr,ape,asf,au,avi,caf,flac,flv,matroska,mov,mp3,mpeg,mpegts,ogg,w64,wav,wv"
"""By FFmpeg's names. None of them can send it on to another file or a URL, as a playlist does."""
_SUFFIXES = {
    ".aac",
    ".aif",
    ".aiff",
    ".amr",
    ".flac",
    ".m4a",
    ".mka",
    ".mp3",
    ".mp4",
    ".oga",
    ".ogg",
    ".opus",
    ".wav",
    ".webm",
    ".wma",
}
_FULL_SCALE = np.float32(2**15)
_BLOCK = 10 * SAMPLE_RATE


def require_decoder() -> None:
    if find_spec("av") is None:
        raise UsageError("Reading audio files needs PyAV. Run `pip install '.[audio]'` in infopt's folder.")


def recordings(path: PathLike) -> list[Path]:
    """The file, or those directly in a folder, that are audio by their names."""
    own = user_path(path)
    listed = sorted(own.iterdir()) if own.is_dir() else [own]
    return [each for each in listed if each.suffix.lower() in _SUFFIXES and not each.name.startswith(".")]


def audio_blocks(audio: Audio, most_seconds: float = math.inf) -> Generator[Floats, None, None]:
    """Raises `AudioError`, which names a file that was given by its path."""
    if isinstance(audio, str | os.PathLike) or hasattr(audio, "read"):
        return _file_blocks(audio, most_seconds)
    samples = _checked_samples(audio)
    return (samples[start : start + _BLOCK] for start in range(0, len(samples), _BLOCK))


def _checked_samples(given: Any) -> Floats:
    samples = np.asarray(given)
    if samples.ndim != 1 or not (samples.dtype.kind == "f" or samples.dtype == np.int16):
        raise AudioError("Audio must be a file, or one row of 16 kHz samples: floats from -1 to 1, or int16.")
    if not np.isfinite(samples).all():
        raise AudioError("The samples have NaN or infinite values.")
    return samples / _FULL_SCALE if samples.dtype == np.int16 else samples.astype(np.float32, copy=False)


def _file_blocks(given: Any, most_seconds: float) -> Generator[Floats, None, None]:
    require_decoder()
    import av

    is_open = hasattr(given, "read")
    name = "The file" if is_open else os.fspath(given)
    with ExitStack() as stack:
        try:
            file = given if is_open else stack.enter_context(user_path(given).open("rb"))
            options = {"format_whitelist": _CONTAINERS, "protocol_whitelist": "none"}
            container = stack.enter_context(av.open(file, "r", options=options, metadata_errors="replace"))
        except av.FFmpegError:
            raise AudioError(
                f"{name} is empty or damaged, or is not audio such as WAV, FLAC, MP3, M4A or Ogg."
            ) from None
        except OSError as error:
            raise AudioError(f"{name} cannot be read: {error.strerror or error}.") from None
        if (stream := container.streams.best("audio")) is None:
            raise AudioError(f"{name} has no sound track.")
        declared, seconds, faults = (container.duration or 0) / av.time_base, 0.0, list[Exception]()
        for block in _resampled(_frames(container, stream, faults), faults):
            if max(declared, seconds := seconds + len(block) / SAMPLE_RATE) > most_seconds:
                raise AudioError(f"{name} is longer than the limit of {most_seconds / 60:g} minutes.")
            yield block
    if not seconds:
        raise AudioError(f"{name} {'is damaged, and none of it can be decoded' if faults else 'has no samples'}.")
    if faults or seconds < 0.9 * declared - 1:
        _log.warning("%s is damaged or cut off. The %.1f seconds that could be decoded were used.", name, seconds)


def _frames(container: Any, stream: Any, faults: list[Exception]) -> Iterator[Any]:
    """A damaged packet is left out, and a damaged container ends them."""
    import av

    try:
        for packet in container.demux(stream):
            try:
                yield from packet.decode()
            except av.FFmpegError as fault:
                faults.append(fault)
    except (av.FFmpegError, ValueError) as fault:
        faults.append(fault)


def _resampled(frames: Iterator[Any], faults: list[Exception]) -> Iterator[Floats]:
    """Through 16 bits, as in Whisper's training. Files that were joined may change their format on the way."""
    import av

    for _, run in itertools.groupby(frames, lambda frame: (frame.format.name, frame.layout.name, frame.sample_rate)):
        resampler = av.AudioResampler("s16", "mono", SAMPLE_RATE, frame_size=_BLOCK)
        try:
            for frame in itertools.chain(run, [None]):
                yield from (each.to_ndarray()[0] / _FULL_SCALE for each in resampler.resample(frame))
        except av.FFmpegError as fault:
            faults.append(fault)
