"""Markers, such as `<think>` or `[TOOL_CALLS]`, which give a reply its structure.

Where a marker is one token, only that token counts as it, and the same letters in other tokens are plain text. So both
the reply and its format are rewritten with a stand-in for each such token: a lone surrogate, which no decoded text has.
"""

import dataclasses
import itertools
import re
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

from tokenizers import AddedToken

from infopt.artifact.reply_format import ReplyFormat

MARKER = re.compile(r"<[^<>\s]+>|\[/?[A-Z_]+\]")
STAND_IN = re.compile("([\udc00-\udfff])")
T = TypeVar("T")


def common_start(*texts: Sequence[str]) -> list[str]:
    alike = itertools.takewhile(lambda parts: len(set(parts)) == 1, zip(*texts, strict=False))
    return [parts[0] for parts in alike]


class Markers:
    def __init__(self, reply_format: ReplyFormat, added: Mapping[int, AddedToken]) -> None:
        self._added = {token.content: (token_id, token.special) for token_id, token in added.items()}
        self._texts: dict[str, str] = {}
        self.token_ids: dict[str, int] = {}
        """By stand-in."""
        self.format = self._rewritten(reply_format)

    def stand_ins(self, texts: str) -> dict[int, str]:
        """By token id, those that occur in `texts`."""
        return {token_id: stand_in for stand_in, token_id in self.token_ids.items() if stand_in in texts}

    def with_stand_ins(self, text: str) -> str:
        for stand_in, marker in self._texts.items():
            text = text.replace(marker, stand_in)
        return text

    def as_text(self, text: str) -> str:
        """For markers that turn up where they mean nothing. Special ones are left out, as they are of all output."""
        return STAND_IN.sub(lambda found: "" if self._added[marker := self._texts[found[0]]][1] else marker, text)

    def _rewritten(self, value: T) -> T:
        found: Any = value
        if isinstance(found, str):
            found = MARKER.sub(lambda marker: self._stand_in(marker[0]), found)
        elif isinstance(found, tuple):
            found = tuple(map(self._rewritten, found))
        elif dataclasses.is_dataclass(found):
            found = type(value)(**{name: self._rewritten(item) for name, item in vars(value).items()})
        return found

    def _stand_in(self, marker: str) -> str:
        if marker in self._added and marker not in self._texts.values():
            stand_in = chr(0xDC00 + len(self._texts))
            self._texts[stand_in], self.token_ids[stand_in] = marker, self._added[marker][0]
        return self.with_stand_ins(marker)
