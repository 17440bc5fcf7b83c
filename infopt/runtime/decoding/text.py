"""Between text and token ids: the tokenizer, and decoding as tokens arrive."""

import codecs
import functools
import re
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import tokenizers

from infopt.artifact.reply_format import ReplyFormat
from infopt.artifact.text_files import TextFiles
from infopt.errors import ArtifactError, ContextError, UsageError, first_line
from infopt.runtime.decoding.control_tokens import ControlTokens
from infopt.runtime.decoding.messages import MOST_CHARACTERS_PER_TOKEN, Messages, checked_messages, plain_data
from infopt.runtime.decoding.replies.markers import Markers
from infopt.runtime.locks import made_once

if TYPE_CHECKING:
    from infopt.runtime.decoding.chat import Chat

_UNFINISHED = "\N{REPLACEMENT CHARACTER}"
"""What a tokenizer decodes a part of a character to."""
_NOT_UNICODE = "The text is not valid Unicode. Was it decoded with the right encoding?"

_VISIBLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTES = {chr(byte): byte for byte in _VISIBLE} | {
    chr(256 + rank): byte for rank, byte in enumerate(sorted({*range(256)} - {*_VISIBLE}))
}
"""Byte-level tokenizers spell a visible byte as itself, and the others as the characters from 256 on."""
_BYTE_TOKEN = re.compile("<0x([0-9A-F]{2})>")

_CHUNK_CHARACTERS, _TOKENS_PER_CUT = 2**14, 32
"""A long text's tokens are counted a chunk at a time, allowing for those that each cut adds."""
_SHORT_CHARACTERS_PER_TOKEN = 6
"""A text that would fit the context at this rate is not counted first."""


class FramePlace(NamedTuple):
    text: int | None
    """Which text goes here, or None for the special `token`."""
    token: int
    token_type: int


class Tokenizer:
    """Threads may share one."""

    def __init__(self, files: TextFiles) -> None:
        assert files.tokenizer is not None
        self._files, self._frames = files, dict[int, list[FramePlace]]()
        try:
            self._tokenizer = tokenizers.Tokenizer.from_str(files.tokenizer)
        except Exception as error:  # The library raises nothing narrower.
            raise ArtifactError(f"The model's tokenizer.json cannot be read: {first_line(error)}.") from error
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        decoder = self._tokenizer.decoder
        self._is_byte_level = decoder is not None and decoder.decode(["aĠb"]) == "a b"

    @property
    def has_chat_template(self) -> bool:
        return self._files.chat_template is not None

    @property
    def size(self) -> int:
        return self._tokenizer.get_vocab_size()

    @property
    def added_tokens(self) -> dict[int, tokenizers.AddedToken]:
        return self._tokenizer.get_added_tokens_decoder()

    def without_added_tokens(self) -> Any:
        """A `tokenizers.Tokenizer` that shares this one's vocabulary, and takes all that it is given as plain text."""
        bare: Any = tokenizers.Tokenizer(self._tokenizer.model)
        bare.normalizer, bare.pre_tokenizer = self._tokenizer.normalizer, self._tokenizer.pre_tokenizer
        return bare

    @made_once
    def reply_format(self) -> ReplyFormat:
        """An artifact that is too old to have one gets it from its template now."""
        return self._files.reply_format or self.derive_format()

    @made_once
    def markers(self) -> Markers:
        return Markers(self.reply_format, self.added_tokens)

    def derive_format(self, response_template: Any = None) -> ReplyFormat:
        added = {token.content for token in self.added_tokens.values()}
        return self._chat.derive_format(added, response_template)

    def vocabulary(self) -> dict[str, int]:
        return self._tokenizer.get_vocab()

    def special_id(self, role: str) -> int | None:
        """`role` is a name like "eos_token"."""
        text = self._files.special_tokens.get(role)
        return None if text is None else self._tokenizer.token_to_id(text)

    def encode(self, text: str, special_tokens: bool = True) -> list[int]:
        try:
            return self._tokenizer.encode(text, add_special_tokens=special_tokens).ids
        except TypeError:
            raise UsageError(_NOT_UNICODE) from None

    @property
    def hidden_opening(self) -> str:
        """The space that some tokenizers put before every text, and leave out again when they decode it."""
        ids = self.encode_bare(["a"])[0]
        return " " if self.decode(ids) == "a" and self.token_bytes(ids[0]).startswith(b" ") else ""

    def encode_plain(self, text: str) -> list[int]:
        """Without special tokens, even where the text spells one."""
        try:
            return self.without_added_tokens().encode(text, add_special_tokens=False).ids
        except TypeError:
            raise UsageError(_NOT_UNICODE) from None

    def encode_bare(self, texts: list[str]) -> list[list[int]]:
        """Each without special tokens around it."""
        try:
            return [each.ids for each in self._tokenizer.encode_batch_fast(texts, add_special_tokens=False)]
        except TypeError:
            raise UsageError(_NOT_UNICODE) from None

    def frame(self, texts: int) -> list[FramePlace]:
        """Where one text, or each of a pair, goes among the special tokens."""
        if texts not in self._frames:
            sample, places = self._tokenizer.encode("a", "a" if texts > 1 else None), list[FramePlace]()
            for place in map(FramePlace, sample.sequence_ids, sample.ids, sample.type_ids):
                if place.text is None or not places or places[-1].text != place.text:
                    places.append(place)
            self._frames[texts] = places
        return self._frames[texts]

    def encode_chat(
        self,
        messages: Messages,
        reply: bool = True,
        continues: bool = False,
        context: int | None = None,
        variables: Mapping[str, Any] | None = None,
    ) -> list[int]:
        """The template writes any BOS, so none is added."""
        return self.encode_rendered(self.render_chat(messages, reply, continues, context, variables))

    def render_chat(
        self,
        messages: Messages,
        reply: bool,
        continues: bool = False,
        context: int | None = None,
        variables: Mapping[str, Any] | None = None,
    ) -> str:
        """Text for `encode_rendered`, in which the messages' own control tokens are escaped.

        Args:
            reply: End where the assistant starts to speak.
            continues: End within the last message instead.
            context: Refuse, quickly, a chat that has far more tokens than this.
            variables: For the template, such as `tools` or `enable_thinking`.
        """
        if not self.has_chat_template:
            raise UsageError("This model has no chat template. Give it plain text.")
        if taken := (variables or {}).keys() & {
            "self",
            "messages",
            "add_generation_prompt",
            *self._files.special_tokens,
        }:
            raise UsageError(f"chat_template_kwargs cannot set '{min(taken)}'.")
        checked, given = checked_messages(messages, context), plain_data(variables or {}, context)
        check = functools.partial(self.refuse_overlong, context=context)
        return self._chat.render(checked, given, self.reply_format, reply, continues, check)

    def encode_rendered(self, text: str, special_tokens: bool = False) -> list[int]:
        try:
            return self._controls.encode(text, special_tokens)
        except TypeError:
            raise UsageError(_NOT_UNICODE) from None

    def refuse_overlong(self, text: str, context: int | None) -> None:
        """Raise if `text` surely has more than `context` tokens, in a time that depends on `context` alone."""
        if context is None or len(text) <= max(_SHORT_CHARACTERS_PER_TOKEN * context, _CHUNK_CHARACTERS):
            return
        refusal = ContextError(f"The prompt's {len(text):,} characters cannot fit {context} tokens.")
        if len(text) > MOST_CHARACTERS_PER_TOKEN * context:
            raise refusal
        # The text with the fewest tokens to a chunk, and so the slowest to refuse, is one that repeats.
        count = functools.cache(lambda chunk: len(self.encode(chunk, special_tokens=False)) - _TOKENS_PER_CUT)
        total = 0
        for start in range(0, len(text), _CHUNK_CHARACTERS):
            if (total := total + count(text[start : start + _CHUNK_CHARACTERS])) > context:
                raise refusal

    def decode(self, ids: Sequence[int]) -> str:
        return self._tokenizer.decode(ids, skip_special_tokens=True)

    def spelled(self, ids: Sequence[int]) -> str:
        """With the special tokens written out."""
        return self._tokenizer.decode(ids, skip_special_tokens=False)

    def special_text(self, token: int) -> str | None:
        """For a token that `decode` leaves out, how it is written. That is empty for an id past the vocabulary."""
        if (piece := self._tokenizer.id_to_token(token)) is None:
            return ""
        is_left_out = not self.decode([token]) and self._tokenizer.decode([token], skip_special_tokens=False)
        return piece if is_left_out else None

    def added_bytes(self, previous: int | None, token: int) -> bytes:
        """What `token` adds to a text. Tokenizers that mark spaces drop the one that a text starts with."""
        piece, alone = self._tokenizer.id_to_token(token) or "", self.decode([token])
        if alone != piece and (byte := _BYTE_TOKEN.fullmatch(piece)):
            return bytes.fromhex(byte[1])
        if _UNFINISHED in alone and set(piece) <= _BYTES.keys():
            return bytes(_BYTES[character] for character in piece)
        return (alone if previous is None else self.decode([previous, token])[len(self.decode([previous])) :]).encode()

    def token_bytes(self, token: int) -> bytes:
        """What one token stands for, which may be part of a character."""
        piece = self._tokenizer.id_to_token(token) or ""
        if self._is_byte_level and set(piece) <= _BYTES.keys():
            return bytes(_BYTES[character] for character in piece)
        if byte := _BYTE_TOKEN.fullmatch(piece):
            return bytes.fromhex(byte[1])
        return piece.replace("\N{LOWER ONE EIGHTH BLOCK}", " ").encode()

    @made_once
    def _controls(self) -> ControlTokens:
        return ControlTokens(self._tokenizer, self._files.chat_template or "")

    @made_once
    def _chat(self) -> "Chat":
        from infopt.runtime.decoding.chat import Chat  # Jinja is slow to import.

        return Chat(self._files.chat_template or "", self._files.special_tokens, self._controls)


class TextStream:
    """Gives out text as tokens arrive, holding back half a character and whatever may become a stop string.

    Each run of bytes that is not a character becomes one replacement character.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        stop: Sequence[str],
        after: Sequence[int] = (),
        markers: Mapping[int, str] | None = None,
    ) -> None:
        """The text goes on from that of the tokens `after`. `markers` has a stand-in to give out for some tokens."""
        self._tokenizer, self._markers = tokenizer, markers or {}
        self._stop = {each: each for each in stop}
        """Each stop string, by the ways that it may be spelled."""
        self._previous = next((token for token in reversed(after) if tokenizer.special_text(token) is None), None)
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._stand_ins: dict[str, str] = {}
        """For each special token that is in a stop string, a character that no decoded text has."""
        self._held = ""
        self.stopped: str | None = None
        """The stop string that was found."""

    def push(self, token: int) -> str:
        return self.release(self.decode(token))

    def decode(self, token: int) -> str:
        """What it adds, with stand-ins, and before any stop string is looked for."""
        if token in self._markers:
            new, self._previous = self._decoder.decode(b"", final=True) + self._markers[token], token
        elif (special := self._tokenizer.special_text(token)) is None:
            new, self._previous = self._decoder.decode(self._tokenizer.added_bytes(self._previous, token)), token
        else:
            new = self._stand_in(special)
        return new

    def release(self, new: str) -> str:
        text, stops = self._held + new, self._stop
        found = {index: stops[stop] for stop in stops if (index := text.find(stop)) >= 0}
        starts = (i for i in range(len(text)) if any(stop.startswith(text[i:]) for stop in stops))
        safe = min(found) if found else next(starts, len(text))
        self._held, self.stopped = text[safe:], found.get(safe)
        return self.visible(text[:safe])

    def finish(self) -> str:
        """Whatever was held back."""
        return self.release_held() + ("" if self.stopped else self.decode_rest())

    def decode_rest(self) -> str:
        return self._decoder.decode(b"", final=True)

    def release_held(self) -> str:
        held, self._held = self._held, ""
        return "" if self.stopped else self.visible(held)

    def _stand_in(self, special: str) -> str:
        """A special token is left out of the text, but a stop string that names it must find it."""
        if special and special not in self._stand_ins and (naming := [x for x in self._stop if special in x]):
            self._stand_ins[special] = surrogate = chr(0xD800 + len(self._stand_ins))
            self._stop |= {stop.replace(special, surrogate): self._stop[stop] for stop in naming}
        return self._decoder.decode(b"", final=True) + self._stand_ins[special] if special in self._stand_ins else ""

    def visible(self, text: str) -> str:
        return text.translate(dict.fromkeys(map(ord, self._stand_ins.values())))
