"""The grammar of a whole reply: any reasoning, and then an answer or calls to tools."""

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from llguidance import regex_to_lark
from llguidance.gbnf_to_lark import any_to_lark

from infopt.artifact.reply_format import CallFormat, Tags
from infopt.errors import UsageError, first_line
from infopt.runtime.decoding.constraints.lark import ANY_TEXT, Lark, quoted
from infopt.runtime.decoding.constraints.schemas import (
    MAX_DEPTH,
    PlainString,
    Schema,
    properties,
    resolved,
    standing_alone,
)
from infopt.runtime.decoding.replies.markers import STAND_IN
from infopt.runtime.decoding.replies.plan import BREAKS, ReplyPlan, looks_like_text

_SPACE = r"/[ \t\r\n]{1,4}/"
_OBJECT_KEYWORDS = {"type", "properties", "required", "additionalProperties"}


@dataclass(frozen=True)
class Answer:
    """What the text of a reply must match. One of the three is given."""

    schema: Schema = None
    regex: str | None = None
    grammar: str | None = None

    def rule(self, lark: Lark) -> str:
        if self.regex is not None:
            return lark.lexeme(f"/{regex_to_lark(self.regex, '')}/" if self.regex else '""')
        if self.grammar is None:
            return lark.json(self.schema if isinstance(self.schema, dict) else {"allOf": [self.schema]})
        try:
            return lark.embedded(any_to_lark(self.grammar))
        except Exception as error:  # Its converter raises nothing narrower.
            cause = first_line(error)[:200]
            raise UsageError(f"The grammar has no Lark rule named 'start', and is not GBNF either: {cause}") from None


def reply_grammar(plan: ReplyPlan | None, answer: Answer | None, before: str = "") -> str:
    """`before` is text that comes first, where there is no `plan`."""
    lark = Lark(plan.markers.token_ids if plan else {})
    text = answer.rule(lark) if answer else lark.lexeme(ANY_TEXT)
    if plan is None:
        return lark.finished(f"{lark.literal(before)} {text}" if before else text)
    space = f"{lark.lexeme(_SPACE)}?"
    ways = [] if plan.tools and plan.tools.is_required else [f"{lark.literal(plan.before_text)} {text}"]
    is_free = bool(ways) and not (answer or plan.before_text)
    before_calls = "" if answer and ways else space
    ways += [_calls(lark, plan, form, None if is_free else before_calls) for form in plan.calls]
    body = lark.either(ways)
    if plan.reasoning is None:
        return lark.finished(body)
    gap = f"{lark.either(map(lark.literal, BREAKS))}?" if answer else "" if is_free else space
    thought = f"{lark.through(plan.reasoning.close)} {gap}"
    if not plan.starts_reasoning:
        opening = plan.reasoning.open
        thought = f"({_at_start(lark, opening) if is_free else lark.literal(opening)} {thought})?"
    return lark.finished(f"{thought} {body}")


def _at_start(lark: Lark, opening: str) -> str:
    """Where any text may come instead."""
    text, *rest = STAND_IN.split(opening, maxsplit=1)
    start = lark.lexeme(rf"/\s*/ {quoted(text)}", is_lazy=bool(text))
    return f"{start} {lark.literal(''.join(rest))}"


def _calls(lark: Lark, plan: ReplyPlan, form: CallFormat, before: str | None) -> str:
    """They come after `before`. If that is None, the reply may be any text instead."""
    assert plan.tools
    arguments = {
        name: _Tagged(lark, form.tags, parameters).arguments(name) if form.tags else lark.json(parameters)
        for name, parameters in plan.tools.parameters.items()
    }

    def call(start: str, write: Callable[[str], str] = lark.literal) -> str:
        return lark.either(f"{write(head)} {arguments[name]}" for head, name in plan.heads(start, form).items())

    if looks_like_text(form):
        first = call(form.opening, partial(_at_start, lark)) if before is None else f"{before} {call(form.opening)}"
    elif before is None and (trigger := plan.trigger(form)):
        first = f"{lark.through(trigger)} {lark.literal(form.opening.removeprefix(trigger))} {call('')}"
    else:
        first = f"{before} {lark.literal(form.opening)} {call('')}"
    more = "" if form.between is None else f"({lark.literal(form.between)} {call('')})*"
    return f"{first} {more} {lark.literal(form.closing)}"


class _Tagged:
    """The arguments of one tool, in a format that has tags."""

    def __init__(self, lark: Lark, tags: Tags, root: Schema) -> None:
        self._lark, self._tags, self._root = lark, tags, root
        self._values: dict[str, str | None] = {}
        """The rule for each schema, by its JSON. None while it is being made, as when it refers to itself."""

    def arguments(self, tool: str) -> str:
        schema, before = resolved(self._root, self._root), self._tags.before_key
        known = _OBJECT_KEYWORDS
        if isinstance(schema.get("additionalProperties"), dict) and not schema.get("properties"):
            known = known - {"additionalProperties"}  # Only listed properties are written, so it would get none.
        if stray := schema.keys() - known:
            raise UsageError(
                f"The keyword '{min(stray)}' is not supported at the top of the parameters of '{tool}', "
                "since this model does not write arguments as JSON."
            )
        members = {
            key: f"{self._lark.literal(before + key)} {self._argument(each)}"
            for key, each in properties(schema, self._root).items()
        }
        return self._members(members, schema, self._tags.separator)

    def _members(self, members: dict[str, str], schema: Mapping[str, Any], separator: str) -> str:
        """In order, leaving out any that are optional."""
        first = later = ""
        for key in reversed(sorted(members, key=str.lower) if self._tags.is_sorted else members):
            is_optional, rest = key not in schema.get("required", ()), f"{members[key]} {later}"
            first = self._lark.rule(rest, *[first] * is_optional)
            later = self._lark.rule(f"{self._lark.literal(separator)} {rest}", *[later] * is_optional)
        return first

    def _argument(self, schema: Schema) -> str:
        lark, string, other = self._lark, self._tags.string, self._tags.other
        if string and (plain := PlainString.of(schema, self._root)):
            ways = [f"{lark.literal(string.open)} {self._text(plain, string.close)}"]
            if plain.is_nullable and (string != other or plain.choices):
                ways.append(lark.literal(f"{other.open}null{other.close}"))
            return lark.either(ways)
        value = self._value(schema, 0)
        if resolved(schema, self._root) == {"type": "boolean"} and not self._tags.quote:
            value = lark.rule(value, '"True"', '"False"')
        return f"{lark.literal(other.open)} {value} {lark.literal(other.close)}"

    def _text(self, plain: PlainString, close: str) -> str:
        if plain.choices:
            return self._lark.either(self._lark.literal(choice + close) for choice in plain.choices)
        if not plain.least and plain.most is None:
            return self._lark.through(close)
        return self._lark.through(close, f"/(?s:.){{{plain.least},{'' if plain.most is None else plain.most}}}/")

    def _value(self, schema: Schema, depth: int) -> str:
        """With the format's own quotes and bare keys as far as the schema is simple, and from there on as JSON."""
        quote, key = self._tags.quote, json.dumps(schema)
        if quote and key not in self._values and depth < MAX_DEPTH:
            self._values[key] = None
            self._values[key] = self._simple_value(schema, quote, depth + 1)
        return self._values.get(key) or self._lark.json(standing_alone(schema, self._root), is_compact=bool(quote))

    def _simple_value(self, schema: Schema, quote: str, depth: int) -> str | None:
        lark, own = self._lark, resolved(schema, self._root)
        if plain := PlainString.of(schema, self._root):
            return lark.rule(f"{lark.literal(quote)} {self._text(plain, quote)}", *['"null"'] * plain.is_nullable)
        if own.keys() == {"anyOf"}:
            return lark.either(self._value(each, depth) for each in own["anyOf"])
        if own.get("type") == "array" and own.keys() == {"type", "items"} and isinstance(own["items"], dict):
            item = self._value(own["items"], depth)
            return lark.rule(f'"[" ({item} ("," {item})*)? "]"')
        listed = own.get("type") == "object" and own.keys() <= _OBJECT_KEYWORDS and properties(own, self._root)
        if listed and all(re.fullmatch(r"[\w.-]+", key) for key in listed):
            members = {key: f"{lark.literal(f'{key}:')} {self._value(each, depth)}" for key, each in listed.items()}
            return lark.rule(f'"{{" {self._members(members, own, ",")} "}}"')
        return None
