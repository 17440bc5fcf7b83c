"""Reads a tokenizer's `response_template`, which tells transformers how to parse a reply.

Its patterns accept many spellings, and a grammar needs one. So each is reduced to the plainest text that it matches.
"""

import re
from typing import Any

from infopt.artifact.reply_format import CallFormat, Delimiters, Tags

_GROUP = re.compile(r"\(\?P<\w+>(?:\[[^\]]*\]|[^()])*\)")
_SPACE = re.compile(r"\\s[*?]|\\n\?")
_LITERAL = re.compile(r"(?:\\[^\w]|\\n|[^\\.^$*+?()\[\]{}|])*")
_UNREADABLE = (ValueError, LookupError, TypeError, AttributeError)


def declared_reasoning(template: Any) -> Delimiters | None:
    try:
        field = template["fields"].get("reasoning_content") or template["fields"]["thinking"]
        (opening,), (closing,) = _anchor(field, "open"), _anchor(field, "close")
    except _UNREADABLE:
        return None
    return Delimiters(opening.strip(), closing.strip()) if opening.strip() and closing.strip() else None


def declared_calls(template: Any) -> CallFormat | None:
    try:
        return _calls(template["fields"]["tool_calls"])
    except _UNREADABLE:
        return None


def _calls(field: dict[str, Any]) -> CallFormat | None:
    (opening, *named), (closing,) = _anchor(field, "open"), _anchor(field, "close") or [""]
    options, middle, tags = field.get("content_args", {}), "".join(named), None
    if field["content"] == "xml-inline" and named:
        before_key, value_open, value_close = _texts(options["tag_pattern"])
        value = Delimiters(value_open, value_close)
        tags = Tags(before_key, value, value, "")
    elif field["content"] != "json":
        return None
    elif named and options.get("unquoted_keys"):
        quote, middle, closing = options["string_delims"][0][0], middle + "{", "}" + closing
        tags = Tags("", Delimiters(f":{quote}", quote), Delimiters(":", ""), ",", quote)
    elif not named:
        start, middle = '{"name": "', '", "arguments": '
        if field.get("transform_each"):
            return CallFormat(f"{opening}[{start}", middle, f"}}]{closing}", f"}}, {start}")
        opening, closing = opening + start, "}" + closing
    return CallFormat(opening, middle, closing, closing + opening if field.get("repeats") else None, tags)


def _anchor(field: dict[str, Any], name: str) -> list[str]:
    if f"{name}_pattern" in field:
        return _texts(field[f"{name}_pattern"])
    given = field.get(name, [])
    return [given] if isinstance(given, str) else given[:1]


def _texts(pattern: str) -> list[str]:
    """Those around the pattern's named groups."""
    parts = [_SPACE.sub("", part) for part in _GROUP.split(pattern)]
    if not all(map(_LITERAL.fullmatch, parts)):
        raise ValueError("The pattern has alternatives.")
    return [re.sub(r"\\(.)", lambda found: "\n" if found[1] == "n" else found[1], part) for part in parts]
