"""Builds a grammar in llguidance's dialect of Lark. Each method returns an expression for use in other rules."""

import json
import re
from collections.abc import Iterable, Mapping
from typing import Any

from infopt.errors import UsageError
from infopt.runtime.decoding.constraints.schemas import has_open_objects
from infopt.runtime.decoding.replies.markers import STAND_IN

ANY_TEXT = "/(?s:.*)/"
MAX_CHARACTERS = 2**22
"""Of all the schemas in one grammar."""
_COMPACT = {"whitespace_flexible": False}
_SPACED = _COMPACT | {"item_separator": ", ", "key_separator": ": "}
"""With one way to space it, all the JSON between two values is forced, and a model cannot loop on white space."""
_LEXEME = re.compile(r'"[\w.:/-]+"|[:,] |.', re.DOTALL)


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


class Lark:
    def __init__(self, token_ids: Mapping[str, int]) -> None:
        """`token_ids` are by stand-in."""
        self._token_ids = token_ids
        self._names: dict[tuple[str, str], str] = {}
        self._room = MAX_CHARACTERS
        self._others: list[dict[str, Any]] = []

    def rule(self, *alternatives: str, options: str = "") -> str:
        body = " | ".join(each.strip() or '""' for each in alternatives)
        return self._names.setdefault((options, body), f"rule{len(self._names)}")

    def either(self, alternatives: Iterable[str]) -> str:
        return self.rule(*alternatives)

    def literal(self, text: str) -> str:
        """In pieces no longer than JSON's, since the lexer commits to the longer of two similar texts."""
        return " ".join(
            f"<[{self._token_ids[each]}]>" if each in self._token_ids else quoted(each)
            for each in _LEXEME.findall(text)
        )

    def lexeme(self, pattern: str, is_lazy: bool = False) -> str:
        """A lazy one ends at its first match, and then rules out every other that was still matching."""
        name = self._names.setdefault(("lexeme", pattern), f"LEXEME{len(self._names)}")
        return self.rule(name, options="[lazy]") if is_lazy else name

    def through(self, end: str, pattern: str = ANY_TEXT) -> str:
        """Text that matches `pattern`, and then the first `end`."""
        text, *rest = STAND_IN.split(end, maxsplit=1)
        if not rest and pattern != ANY_TEXT:
            pattern = f"({pattern}) & ~({ANY_TEXT} {quoted(text)} {ANY_TEXT})"
        return f"{self.lexeme(f'({pattern}) {quoted(text)}', is_lazy=not rest)} {self.literal(''.join(rest))}"

    def json(self, schema: Mapping[str, Any], is_compact: bool = False) -> str:
        # An escape could spell a listed key anew, as an additional one with another type.
        escapes = {"json_allow_general_unicode_escapes": not has_open_objects(schema)}
        style = (_COMPACT if is_compact else _SPACED) | escapes
        self._room -= len(text := json.dumps({**schema, "x-guidance": style}))
        if self._room < 0:
            raise UsageError(f"The schemas make a grammar of over {MAX_CHARACTERS:,} characters, which is the limit.")
        return self.rule(f"%json {text}")

    def embedded(self, grammar: str) -> str:
        """Another Lark grammar, whose names stay its own."""
        self._others.append({"name": (name := f"other{len(self._others)}"), "lark_grammar": grammar})
        return self.rule(f"@{name}")

    def finished(self, start: str) -> str:
        """For llguidance's matcher."""
        lines = [f"start: {start}"]
        lines += [f"{name}{options.replace('lexeme', '')}: {body}" for (options, body), name in self._names.items()]
        return json.dumps({"grammars": [{"lark_grammar": "\n".join(lines)}, *self._others]})
