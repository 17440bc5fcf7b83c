"""Reads a recording a block at a time, as mono samples at Whisper's rate."""

import itertools
import logging
import math
import os
from collections.abc import Callable, Generator, Iterator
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
Blocks = Generator[Floats, None, None]

_CONTAINERS = "aac,ac3,aiff,amr,ape,asf,au,avi,caf,flac,flv,matroska,mov,mp3,mpeg,mpegts,ogg,w64,wav,wv"
"""By FFmpeg's names. None of them can send it on to another file or a URL, as a playlist does."""
_SUFFIXES = {
    *(".aac", ".aif", ".aiff", ".amr", ".caf", ".flac", ".m4a", ".m4b", ".mka", ".mp3", ".oga", ".ogg", ".opus"),
    *(".wav", ".wma", ".avi", ".m4v", ".mkv", ".mov", ".mp4", ".webm"),
}
_FULL_SCALE = np.float32(2**15)
_BLOCK = 10 * SAMPLE_RATE
_MOST_CHANNELS, _MOST_OVERLOAD = 8, 8
_LEAST_GAP, _LONGEST_UNDECLARED = 0.1, 24 * 3600
"""In seconds. A frame's time that lies past the recording's end is a fault, and no gap."""


def require_decoder() -> None:
    if find_spec("av") is None:
        raise UsageError("Reading audio files needs PyAV. Run `pip install '.[audio]'` in infopt's folder.")


def recordings(path: PathLike) -> list[Path]:
    """The file, or those directly in a folder, that are audio or video by their names."""
    own = user_path(path)
    listed = sorted(own.iterdir()) if own.is_dir() else [own]
    return [each for each in listed if each.suffix.lower() in _SUFFIXES and not each.name.startswith(".")]


def audio_blocks(audio: Audio, most_seconds: float = math.inf, warn: Callable[[str], None] = _log.warning) -> Blocks:
    """Raises `AudioError`, which names a file that was given by its path. So does the warning of partial damage."""
    if isinstance(audio, str | os.PathLike) or hasattr(audio, "read"):
        return _file_blocks(audio, most_seconds, warn)
    samples = _checked_samples(audio)
    return (samples[start : start + _BLOCK] for start in range(0, len(samples), _BLOCK))


def _checked_samples(given: Any) -> Floats:
    samples = np.asarray(given)
    if samples.ndim != 1 or not (samples.dtype.kind == "f" or samples.dtype == np.int16):
        raise AudioError("Audio must be a file, or one row of 16 kHz samples: floats from -1 to 1, or int16.")
    samples = samples / _FULL_SCALE if samples.dtype == np.int16 else samples.astype(np.float32, copy=False)
    if not (peak := np.abs(samples).max(initial=0)) <= _MOST_OVERLOAD:
        raise AudioError(f"Samples must lie between -1 and 1, and these reach {peak:g}.")
    return samples


def _file_blocks(given: Any, most_seconds: float, warn: Callable[[str], None]) -> Blocks:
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
        except (OSError, ValueError) as error:
            raise AudioError(f"{name} cannot be read: {getattr(error, 'strerror', None) or error}.") from None
        if (stream := container.streams.best("audio")) is None:
            raise AudioError(f"{name} has no sound track.")
        if (channels := getattr(stream.codec_context, "channels", 0)) > _MOST_CHANNELS:
            raise AudioError(f"{name} has {channels} channels, and the limit is {_MOST_CHANNELS}.")
        start, declared = ((time or 0) / av.time_base for time in (container.start_time, container.duration))
        seconds, faults = 0.0, list[Exception]()
        frames = _after_gaps(_frames(container, stream, faults), start, start + (declared or _LONGEST_UNDECLARED))
        for block in _resampled(frames, faults):
            if max(declared, seconds := seconds + len(block) / SAMPLE_RATE) > most_seconds:
                raise AudioError(f"{name} is longer than the limit of {most_seconds / 60:g} minutes.")
            yield block
    if not seconds:
        raise AudioError(f"{name} {'is damaged, and none of it can be decoded' if faults else 'has no samples'}.")
    if faults or seconds < 0.9 * declared - 1:
        warn(f"{name} is damaged or cut off. The {seconds:.1f} seconds that could be decoded were used.")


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


def _after_gaps(frames: Iterator[Any], clock: float, end: float) -> Iterator[Any]:
    """The frames, with the seconds of any gap before one, so that times keep in step with a video."""
    for frame in frames:
        if frame.time is not None and clock + _LEAST_GAP < frame.time <= end:
            yield frame.time - clock
            clock = frame.time
        clock += frame.samples / frame.sample_rate
        yield frame


def _resampled(items: Iterator[Any], faults: list[Exception]) -> Iterator[Floats]:
    """Through 16 bits, as in Whisper's training. Files that were joined may change their format on the way."""
    import av

    def form(item: Any) -> object:
        return None if isinstance(item, float) else (item.format.name, item.layout.name, item.sample_rate)

    for kind, run in itertools.groupby(items, form):
        if kind is None:
            silent = round(sum(run) * SAMPLE_RATE)
            yield from (np.zeros(min(left, _BLOCK), np.float32) for left in range(silent, 0, -_BLOCK))
            continue
        resampler = av.AudioResampler("s16", "mono", SAMPLE_RATE, frame_size=_BLOCK)
        try:
            for frame in itertools.chain(run, [None]):
                yield from (each.to_ndarray()[0] / _FULL_SCALE for each in resampler.resample(frame))
        except av.FFmpegError as fault:
            faults.append(fault)
