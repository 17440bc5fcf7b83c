"""Keeps what a message says from being tokenized as the tokens that give a chat its structure.

Before the template sees a message, the first character of each control token in it is escaped. In the rendered text,
any control token that is left is the template's. Text with no escape is tokenized as usual. Other text goes to a copy
of the tokenizer that knows the control tokens only by secret names, which the template's are changed to.
"""

import functools
import os
import re
from collections.abc import Callable, Iterable
from typing import Any

import tokenizers

from infopt.runtime.locks import made_once

_ESCAPE = "~infopt"
"""A character's code follows. Plain ASCII comes through a template's filters whole, but for its case."""
_ESCAPED = re.compile(rf"{_ESCAPE}((?:0\d|10)\d{{5}})", re.IGNORECASE | re.ASCII)
_LOOKS_LIKE_CONTROL = re.compile(r"<[|\uff5c].+[|\uff5c]>")


class ControlTokens:
    """The special tokens, and the added ones that the template mentions or that look like `<|this|>`."""

    def __init__(self, tokenizer: tokenizers.Tokenizer, template: str) -> None:
        self._tokenizer, self._added = tokenizer, tokenizer.get_added_tokens_decoder()
        self._texts: dict[int, str] = {
            token_id: text
            for token_id, token in self._added.items()
            if (text := token.content).strip()
            and (token.special or text in template or _LOOKS_LIKE_CONTROL.fullmatch(text))
        }
        self.all = list(self._texts.values())
        self.special = [text for token_id, text in self._texts.items() if self._added[token_id].special]
        self._secret = os.urandom(16).hex()

    def encode(self, text: str, special_tokens: bool) -> list[int]:
        """Escaped characters are restored, and are never part of a control token."""
        encoding = self._tokenizer.encode(text, add_special_tokens=special_tokens)
        found = [
            (token, start, end)
            for token, (start, end) in zip(encoding.ids, encoding.offsets, strict=True)
            if token in self._texts and start < end
        ]
        # A normalizer can make a control token of other characters, such as full-width ones.
        written = [(token, at) for token, start, end in found if (at := text.find(self._texts[token], start, end)) >= 0]
        if len(written) == len(found) and not _ESCAPED.search(text):
            return encoding.ids
        pieces, done = [], 0
        for token, start in written:
            pieces += [_unescaped(text[done:start]), self._alias(token)]
            done = start + len(self._texts[token])
        return self._encode_aliased("".join([*pieces, _unescaped(text[done:])]), special_tokens)

    def _encode_aliased(self, text: str, special_tokens: bool) -> list[int]:
        (tokenizer, own_ids), ids = self._aliased, list[int]()
        encoding = tokenizer.encode(text, add_special_tokens=special_tokens)
        normalized = tokenizer.normalizer.normalize_str if tokenizer.normalizer else str
        for token, (start, end), is_extra in zip(
            encoding.ids, encoding.offsets, encoding.special_tokens_mask, strict=True
        ):
            if is_extra:  # The post-processor's, such as a BOS.
                ids.append(token)
            elif token in own_ids:
                ids.append(own_ids[token])
            elif token in self._texts and self._texts[token] in normalized(text[start:end]):
                # The vocabulary has it as a word too, so it is spelled out.
                ids += [each.id for character in self._texts[token] for each in tokenizer.model.tokenize(character)]
            else:
                ids.append(token)
        return ids

    def _alias(self, token: int) -> str:
        return f"<{self._secret}{token}>"

    @made_once
    def _aliased(self) -> tuple[Any, dict[int, int]]:
        """The copy, which shares the original's vocabulary, and the original's id for each of its added tokens."""
        copy: Any = tokenizers.Tokenizer(self._tokenizer.model)
        names, added = {}, []
        for stage in ("normalizer", "pre_tokenizer", "post_processor"):
            setattr(copy, stage, getattr(self._tokenizer, stage))
        for token_id, token in self._added.items():
            names[token_id] = self._alias(token_id) if token_id in self._texts else token.content
            rules = {rule: getattr(token, rule) for rule in ("lstrip", "rstrip", "normalized", "single_word")}
            rules["single_word"] &= token_id not in self._texts
            added.append(tokenizers.AddedToken(names[token_id], **rules))
        copy.add_tokens(added)
        return copy, {copy.token_to_id(name): token_id for token_id, name in names.items()}


def escaper(words: Iterable[str], said: str) -> Callable[[str], str]:
    """For the parts of `said`: escapes the first character of each of `words`, and of whatever looks like an escape."""
    present = [f"{re.escape(word[0])}(?={re.escape(word[1:])})" for word in words if word in said]
    pattern = re.compile("|".join([*present, f"{_ESCAPE[0]}(?=(?i:{_ESCAPE[1:]}))"]))
    return functools.partial(pattern.sub, lambda found: f"{_ESCAPE}{ord(found[0]):07}")


def _unescaped(text: str) -> str:
    return _ESCAPED.sub(lambda found: chr(int(found[1])), text)
