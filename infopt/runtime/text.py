"""Between text and token ids: the tokenizer, the chat template, and decoding as tokens arrive."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.sandbox
import tokenizers

from infopt.errors import UsageError

Messages = Sequence[Mapping[str, Any]]

_UNFINISHED = "\N{REPLACEMENT CHARACTER}"
"""What a tokenizer decodes the first bytes of a character to."""

_VISIBLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTES = {chr(byte): byte for byte in _VISIBLE} | {
    chr(256 + rank): byte for rank, byte in enumerate(sorted({*range(256)} - {*_VISIBLE}))
}
"""Byte-level tokenizers spell a visible byte as itself, and the others as the characters from 256 on."""


@dataclass(frozen=True)
class TextFiles:
    """A tokenizer as an artifact stores it. A model compiled without one has none of these."""

    tokenizer: str | None = None
    chat_template: str | None = None
    special_tokens: dict[str, str] = field(default_factory=dict)


class Tokenizer:
    def __init__(self, files: TextFiles) -> None:
        assert files.tokenizer is not None
        self._files = files
        self._tokenizer = tokenizers.Tokenizer.from_str(files.tokenizer)
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()

    @property
    def has_chat_template(self) -> bool:
        return self._files.chat_template is not None

    def vocabulary(self) -> dict[str, int]:
        return self._tokenizer.get_vocab()

    def encode(self, text: str, special_tokens: bool = True) -> list[int]:
        try:
            return self._tokenizer.encode(text, add_special_tokens=special_tokens).ids
        except TypeError:
            raise UsageError("The text is not valid Unicode. Was it decoded with the right encoding?") from None

    def encode_chat(self, messages: Messages, reply: bool = True) -> list[int]:
        """The template writes any BOS, so none is added."""
        return self.encode(self.render_chat(messages, reply), special_tokens=False)

    def render_chat(self, messages: Messages, reply: bool, continues: bool = False) -> str:
        """With `reply`, ends where the assistant starts to speak."""
        if not self.has_chat_template:
            raise UsageError("This model has no chat template. Give it plain text.")
        if not all(isinstance(message, Mapping) and {"role", "content"} <= message.keys() for message in messages):
            raise UsageError("Each chat message needs a 'role' and a 'content'.")
        try:
            text = self._template.render(messages=messages, add_generation_prompt=reply, **self._files.special_tokens)
        except (jinja2.TemplateError, TypeError) as error:
            raise UsageError(f"The model's chat template refused these messages: {error}") from None
        if continues:
            last = last if (last := messages[-1]["content"]) in text else last.strip()
            return text[: text.rindex(last) + len(last)]
        return text

    def decode(self, ids: Sequence[int]) -> str:
        return self._tokenizer.decode(ids, skip_special_tokens=True)

    def token_bytes(self, token: int) -> bytes:
        """What one token stands for, which may be part of a character."""
        piece = self._tokenizer.id_to_token(token) or ""
        if isinstance(self._tokenizer.decoder, tokenizers.decoders.ByteLevel) and set(piece) <= _BYTES.keys():
            return bytes(_BYTES[character] for character in piece)
        if byte := re.fullmatch("<0x([0-9A-F]{2})>", piece):
            return bytes.fromhex(byte[1])
        return piece.replace("\N{LOWER ONE EIGHTH BLOCK}", " ").encode()

    @cached_property
    def _template(self) -> jinja2.Template:
        """In the environment that transformers gives chat templates."""
        environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[jinja2.ext.loopcontrols, _GenerationTag]
        )
        environment.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False} | options)
        helpers = {"raise_exception": _refuse, "strftime_now": lambda form: datetime.now().strftime(form)}
        return environment.from_string(self._files.chat_template or "", helpers | {"tools": None, "documents": None})


class _GenerationTag(jinja2.ext.Extension):
    """`{% generation %}` marks the assistant's words for training, and renders as its contents."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


class TextStream:
    """Gives out text as tokens arrive, holding back half a character and whatever may become a stop string."""

    def __init__(self, tokenizer: Tokenizer, stop: Sequence[str]) -> None:
        self._tokenizer, self._stop = tokenizer, stop
        self._ids: list[int] = []
        self._decoded = 0
        """How many of `_ids` are already text. They stay because a token's text can depend on the one before."""
        self._held = ""
        self.stopped = False

    def push(self, token: int) -> str:
        self._ids.append(token)
        new = self._new_text()
        if not new or new.endswith(_UNFINISHED):
            return self._cut_at_stop(self._held + new.rstrip(_UNFINISHED)) or ""
        self._ids = self._ids[self._decoded :]
        self._decoded = len(self._ids)
        text = self._held + new
        if (last := self._cut_at_stop(text)) is not None:
            return last
        starts = (i for i in range(len(text)) if any(stop.startswith(text[i:]) for stop in self._stop))
        safe = next(starts, len(text))
        self._held = text[safe:]
        return text[:safe]

    def finish(self) -> str:
        """Whatever was held back."""
        return "" if self.stopped else self._held + self._new_text()

    def _new_text(self) -> str:
        return self._tokenizer.decode(self._ids)[len(self._tokenizer.decode(self._ids[: self._decoded])) :]

    def _cut_at_stop(self, text: str) -> str | None:
        found = [index for stop in self._stop if (index := text.find(stop)) >= 0]
        self.stopped = bool(found)
        return text[: min(found)] if found else None
