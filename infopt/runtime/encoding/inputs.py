"""Turns what an encoder is given into tokens, which are cut to its limit as transformers cuts them."""

import itertools
import logging
import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from infopt.artifact.encoder_text import EncoderText
from infopt.artifact.text_files import TextFiles
from infopt.errors import UsageError, unknown
from infopt.ir.signature import Signature
from infopt.runtime.decoding.text import Tokenizer
from infopt.runtime.encoding.executor import Text

_log = logging.getLogger("infopt")

_CHARACTERS_PER_TOKEN = 128
"""No more of a text is tokenized than the context would hold at this rate."""

Input = str | Sequence[int]
"""A text, or the token ids of one, with its special tokens."""


class EncoderInputs:
    def __init__(self, files: TextFiles, signature: Signature) -> None:
        self.max_context, self._vocabulary = signature.max_context, signature.vocabulary
        self.rules = files.encoder_text or EncoderText()
        self._tokenizer = Tokenizer(files) if files.tokenizer else None

    def texts(self, given: Sequence[Input], prompt: str = "") -> list[Text]:
        """Each after the `prompt`."""
        strings = [self._capped(prompt + each) for each in given if isinstance(each, str)]
        if prompt and len(strings) < len(given):
            raise UsageError("A prompt cannot be put before token ids. Give texts, or an empty prompt.")
        pieces, unpooled = iter(self._tokenize(strings)), 0 if self.rules.pools_prompt else self._length(prompt)
        return [self._framed([next(pieces)], unpooled) if isinstance(x, str) else self._of_ids(x) for x in given]

    def pairs(self, query: str, documents: Sequence[str]) -> list[Text]:
        if not all(isinstance(each, str) for each in (query, *documents)):
            raise UsageError("The query and each document must be a string.")
        first, *seconds = self._tokenize([self._capped(each) for each in (query, *documents)])
        return [self._framed([first, second]) for second in seconds]

    def prompt(self, name: str | None = None, text: str | None = None) -> str:
        """The one that is given or named, or else the model's default."""
        if name is not None and text is not None:
            raise UsageError("Give either a prompt or the name of one, not both.")
        if text is not None:
            if not isinstance(text, str):
                raise UsageError(f"A prompt must be a string, not {type(text).__name__}.")
            return text
        if name is not None and name not in self.rules.prompts:
            raise unknown("prompt", str(name), self.rules.prompts)
        return self.rules.prompts.get(name or self.rules.default_prompt or "", "")

    def cut_notice(self, count: int, total: int) -> str:
        which = "The text was" if total == 1 else f"{count:,} of {total:,} texts {'was' if count == 1 else 'were'}"
        return f"{which} past the model's limit of {self.max_context:,} tokens, and cut."

    def warn_of_cuts(self, count: int, total: int) -> None:
        if count:
            _log.warning(self.cut_notice(count, total))

    @property
    def tokenizer(self) -> Tokenizer:
        if self._tokenizer is None:
            raise UsageError("This model has no tokenizer, so it takes only token ids. Compile it with one.")
        return self._tokenizer

    def _capped(self, text: str) -> str:
        most = _CHARACTERS_PER_TOKEN * self.max_context
        return text[-most:] if self.rules.cuts_start else text[:most]

    def _tokenize(self, texts: list[str]) -> list[list[int]]:
        return self.tokenizer.encode_bare(texts) if texts else []

    def _length(self, prompt: str) -> int:
        """With the special tokens before it."""
        if not prompt:
            return 0
        opening = itertools.takewhile(lambda place: place.text is None, self.tokenizer.frame(1))
        return len([*opening]) + len(self._tokenize([prompt])[0])

    def _framed(self, parts: list[list[int]], unpooled: int = 0) -> Text:
        """The library would also frame every piece that is cut off, and for a pair every two such pieces."""
        frame = self.tokenizer.frame(len(parts))
        if (room := self.max_context - len(frame) + len(parts)) < len(parts):
            raise UsageError(f"A context of {self.max_context} tokens leaves no room beside the special ones.")
        lengths = _kept_lengths([*map(len, parts)], room)
        kept = [x[len(x) - n :] if self.rules.cuts_start else x[:n] for x, n in zip(parts, lengths, strict=True)]
        ids, types = list[int](), list[int]()
        for place in frame:
            ids += [place.token] if place.text is None else kept[place.text]
            types += [place.token_type] * (len(ids) - len(types))
        return self._checked(Text(ids, types, min(unpooled, len(ids) - 1), sum(map(len, parts)) > room))

    def _of_ids(self, given: Any) -> Text:
        if isinstance(given, bytes):
            raise UsageError("A text cannot be bytes. Decode it first.")
        try:
            ids = [operator.index(token) for token in given]
        except TypeError:
            raise UsageError(f"A text must be a string or a list of token ids, not {given!r:.40}.") from None
        kept = ids[:-1][: self.max_context - 1] + ids[-1:]  # The last is usually a special token.
        return self._checked(Text(kept, [0] * len(kept), was_cut=len(kept) < len(ids)))

    def _checked(self, text: Text) -> Text:
        if not text.ids:
            raise UsageError("A text has no tokens, so it has no embedding.")
        if min(text.ids) < 0 or max(text.ids) >= self._vocabulary:
            raise UsageError(f"Token ids must lie between 0 and {self._vocabulary - 1}.")
        return text


def listed(given: Any, what: str) -> list[Any]:
    if isinstance(given, str | bytes | Mapping) or not isinstance(given, Iterable):
        raise UsageError(f"{what} must be a list, not {type(given).__name__}.")
    return list(given)


def _kept_lengths(lengths: list[int], room: int) -> list[int]:
    """The longer of a pair loses tokens first. If both must, the longer keeps any odd one."""
    if len(lengths) == 1:
        return [min(lengths[0], room)]
    shorter = min(*lengths, room // 2)
    kept = [shorter, min(max(lengths), room - shorter)]
    return kept[::-1] if lengths[0] > lengths[1] else kept
