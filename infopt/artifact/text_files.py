"""The files that turn text into tokens."""

from dataclasses import dataclass, field

from infopt.artifact.encoder_text import EncoderText
from infopt.artifact.reply_format import ReplyFormat
from infopt.artifact.speech_tokens import SpeechTokens


@dataclass(frozen=True)
class TextFiles:
    """A tokenizer as an artifact stores it. A model compiled without one has none of these."""

    tokenizer: str | None = None
    chat_template: str | None = None
    special_tokens: dict[str, str] = field(default_factory=dict)
    reply_format: ReplyFormat | None = None
    encoder_text: EncoderText | None = None
    speech: SpeechTokens | None = None
