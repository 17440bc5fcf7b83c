"""The tokens by which a Whisper model is told its task, and tells of language, silence and time."""

from pydantic import BaseModel


class SpeechTokens(BaseModel, frozen=True):
    languages: dict[str, int] = {}
    """By their codes, such as "fr". A model for English alone has none, and no tasks."""
    tasks: dict[str, int] = {}
    no_timestamps: int
    """The token before it says that there is no speech. Those after it are the timestamps."""
    previous: int
    """It starts the text that came before the audio."""
    latest_start: int | None = None
    """The greatest timestamp that an output may start with, counted from the first."""
