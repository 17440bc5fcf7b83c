"""What `transcribe` gives back, and the file formats for it."""

import html
import json
from collections.abc import Callable
from dataclasses import asdict, dataclass

from infopt.errors import unknown


@dataclass(frozen=True)
class Segment:
    start: float
    """In seconds from the start of the recording, like `end`."""
    end: float
    text: str


@dataclass(frozen=True)
class Transcript:
    text: str
    language: str | None
    """The code of the one that was spoken, such as "en". None if it was to be detected, and nobody spoke."""
    duration: float
    """Of the recording, in seconds."""
    segments: list[Segment]
    warning: str | None = None
    """If a part of the file could not be decoded."""

    def formatted(self, format: str) -> str:
        """As the contents of a file: "text", "json", "srt" or "vtt"."""
        return writer(format)(self)


def _srt(transcript: Transcript) -> str:
    """SRT has no escapes. A blank line would end a cue, and an arrow would look like the times of the next."""
    return "".join(
        f"{number}\n{_times(each, ',')}\n{_one_line(each.text).replace('-->', '→')}\n\n"
        for number, each in enumerate(transcript.segments, 1)
    )


def _vtt(transcript: Transcript) -> str:
    cues = (f"{_times(each, '.')}\n{html.escape(_one_line(each.text), False)}\n\n" for each in transcript.segments)
    return "WEBVTT\n\n" + "".join(cues)


def _one_line(text: str) -> str:
    return " ".join(text.split())


def _times(segment: Segment, decimal_mark: str) -> str:
    def spelled(time: float) -> str:
        seconds, milliseconds = divmod(round(1000 * time), 1000)
        return f"{seconds // 3600:02}:{seconds // 60 % 60:02}:{seconds % 60:02}{decimal_mark}{milliseconds:03}"

    return f"{spelled(segment.start)} --> {spelled(segment.end)}"


_WRITERS: dict[str, Callable[[Transcript], str]] = {
    "text": lambda transcript: transcript.text + "\n",
    "json": lambda transcript: json.dumps(asdict(transcript), ensure_ascii=False) + "\n",
    "srt": _srt,
    "vtt": _vtt,
}


def writer(format: str) -> Callable[[Transcript], str]:
    if format not in _WRITERS:
        raise unknown("format", format, _WRITERS)
    return _WRITERS[format]
