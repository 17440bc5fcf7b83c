"""Reads arguments that are written with tags rather than as JSON."""

import json
from typing import Any

from infopt.artifact.reply_format import Tags
from infopt.runtime.decoding.constraints.schemas import PlainString, Schema, properties
from infopt.runtime.decoding.replies.scanner import Reading, Scanner

_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
"""Templates print values with Python's `str`, so their models have learned these."""


def read_arguments(scanner: Scanner, tags: Tags, parameters: Schema) -> Reading[dict[str, Any] | None]:
    """None if they are cut off within a value."""
    arguments: dict[str, Any] = {}
    schemas = properties(parameters, parameters)
    texts = {key: tags.string and PlainString.of(schema, parameters) for key, schema in schemas.items()}
    while True:
        start = tags.separator * bool(arguments) + tags.before_key
        heads = {start + key + tags.other.open: (key, tags.other) for key in schemas}
        heads |= {start + key + tags.string.open: (key, tags.string) for key in schemas if tags.string and texts[key]}
        if (head := (yield from scanner.accept(heads))) is None:
            return arguments
        key, around = heads[head]
        try:
            if around is tags.string and (plain := texts[key]):
                text = yield from _text(scanner, around.close)
                is_null = (
                    plain.is_nullable and around == tags.other and text in {"null", "None"} - {*(plain.choices or ())}
                )
                arguments[key] = None if is_null else text
            else:
                arguments[key] = yield from _value(scanner, tags.quote)
                yield from _expect(scanner, around.close, after_space=False)
        except EOFError:
            return None


def _expect(scanner: Scanner, *choices: str, after_space: bool = True) -> Reading[str]:
    if (found := (yield from scanner.accept(choices, after_space))) is None:
        raise EOFError
    return found


def _text(scanner: Scanner, close: str) -> Reading[str]:
    parts: list[str] = []
    yield from scanner.until([close], parts.append)
    yield from _expect(scanner, close, after_space=False)
    return "".join(parts)


def _value(scanner: Scanner, quote: str | None) -> Reading[Any]:
    """JSON, in which keys may also be bare, and strings may be between two of `quote`."""
    yield from scanner.skip_space()
    if quote and (yield from scanner.accept([quote])):
        return (yield from _text(scanner, quote))
    if (yield from scanner.peek(['"'])):
        parts: list[str] = []
        yield from scanner.json(parts.append)
        end = yield from _expect(scanner, '"')
        return json.loads("".join(parts) + end)
    if opening := (yield from scanner.accept(["[", "{"])):
        return (yield from _items(scanner, quote, "]" if opening == "[" else "}"))
    word = yield from scanner.scalar()
    if not scanner.text:
        raise EOFError
    return json.loads(_PYTHON_WORDS.get(word, word))


def _items(scanner: Scanner, quote: str | None, close: str) -> Reading[Any]:
    items: list[Any] = []
    while not (yield from scanner.accept([close])):
        if items:
            yield from _expect(scanner, ",")
        if close == "]":
            items.append((yield from _value(scanner, quote)))
            continue
        key = yield from (_value(scanner, None) if (yield from scanner.peek(['"'], True)) else scanner.scalar())
        yield from _expect(scanner, ":")
        items.append((key, (yield from _value(scanner, quote))))
    return items if close == "]" else dict(items)
