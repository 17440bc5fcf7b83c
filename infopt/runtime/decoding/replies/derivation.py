"""Derives a reply's format from a chat template, by rendering replies with known words and cutting around those.

llama.cpp's automatic parser has the same idea. A format of calls is kept only if it writes what the template does.
"""

import re
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any

from infopt.artifact.reply_format import TAGGED_JSON, CallFormat, Delimiters, ReplyFormat, Tags
from infopt.errors import UsageError
from infopt.runtime.decoding.messages import Message
from infopt.runtime.decoding.replies import conventions
from infopt.runtime.decoding.replies.markers import MARKER, common_start
from infopt.runtime.decoding.replies.response_template import declared_calls, declared_reasoning
from infopt.runtime.decoding.replies.tools import ToolCall
from infopt.runtime.decoding.replies.writing import write_calls

Render = Callable[[list[Message], bool, dict[str, Any]], str]
"""Takes the messages, whether to add the generation prompt, and the template's other variables."""

_QUESTION, _THOUGHT, _TEXT, _RESULT, _DESCRIPTION = "Qqxz", "Rqxz", "Tqxz", "Uqxz", "Dqxz"
_NAME, _NAME_2, _KEY, _KEY_2, _VALUE, _VALUE_2, _NUMBER = "naqxz", "nbqxz", "kaqxz", "kbqxz", "vaqxz", "vbqxz", 90817
_ID = "call0qxz"
_WRITTEN_ID = re.compile(rf', "id": "{_ID}\d"|"(?:tool_call_)?id": "(?:{_ID})?\d", |\[[A-Z_]+\]{_ID}\d')
"""The server makes up the ids, so the model is not asked for them."""
_ATOM = re.compile(rf"{MARKER.pattern}|.", re.DOTALL)
_PARAMETERS = {
    "type": "object",
    "properties": {key: {"type": "string", "description": _DESCRIPTION} for key in (_KEY, _KEY_2)},
    "required": [_KEY],
}
_TOOLS = [
    {"type": "function", "function": {"name": name, "description": _DESCRIPTION, "parameters": _PARAMETERS}}
    for name in (_NAME, _NAME_2)
]


def derive_format(render: Render, source: str, added: Collection[str], response_template: Any = None) -> ReplyFormat:
    """`source` is the template's text, and `added` has the tokenizer's added tokens."""
    probe = _Probe(render)
    if not probe.prompt:
        return ReplyFormat()
    shown = probe.reasoning()
    reasoning = shown or declared_reasoning(response_template) or conventions.reasoning(source)
    before_text = _after(reasoning, probe.reply(content=_TEXT).partition(_TEXT)[0]).strip()
    form = ReplyFormat(reasoning, before_text if MARKER.search(before_text) else "")

    call = [ToolCall(_NAME, {_KEY: _VALUE})]
    own = _call_format(lambda calls: probe.calls(calls, reasoning))
    is_unreadable = own is None and _VALUE in probe.calls(call, reasoning)
    calls = own or declared_calls(response_template) or (None if is_unreadable else conventions.calls(added))
    result = {"role": "tool", "tool_call_id": f"{_ID}0", "name": _NAME, "content": _RESULT}
    long_id = _asking(call) | {"tool_calls": [_asking(call)["tool_calls"][0] | {"id": "call_0"}]}
    return replace(
        form,
        calls=conventions.spellings(calls, source) if calls else (TAGGED_JSON,),
        shows_tools=calls is not None and _DESCRIPTION in probe.rendered([], True),
        shows_calls=own is not None,
        shows_results=_RESULT in probe.rendered([_asking(call) if own else _saying(content=_TEXT), result], True),
        needs_short_ids=own is not None and not probe.rendered([long_id], False),
    )


def _saying(**fields: Any) -> Message:
    return {"role": "assistant", "content": ""} | fields


def _asking(calls: list[ToolCall]) -> Message:
    functions = [{"name": call.name, "arguments": call.arguments} for call in calls]
    listed = [{"id": f"{_ID}{number}", "type": "function", "function": each} for number, each in enumerate(functions)]
    return _saying(tool_calls=listed)


class _Probe:
    """Whatever the template refuses comes back empty."""

    def __init__(self, render: Render) -> None:
        self._render, self._variables = render, dict[str, Any](tools=_TOOLS)
        if not self.rendered([], True):
            self._variables = {}
        self.prompt = self._after_question([], True)

    def rendered(self, messages: list[Message], reply: bool) -> str:
        try:
            return self._render([{"role": "user", "content": _QUESTION}, *messages], reply, self._variables)
        except UsageError:
            return ""

    def reply(self, **fields: Any) -> str:
        """What follows the generation prompt, or the part of it that a finished turn has too."""
        text = self._after_question([_saying(**fields)], False)
        return text.removeprefix(_shared_start(text, self.prompt))

    def calls(self, calls: list[ToolCall], reasoning: Delimiters | None) -> str:
        """Without what ends every turn."""
        text, ending = self.reply(**_asking(calls)), self.reply(content=_TEXT).partition(_TEXT)[2]
        shared = common_start(*(_ATOM.findall(each)[::-1] for each in (text, ending)))
        return _WRITTEN_ID.sub("", _after(reasoning, text.removesuffix("".join(reversed(shared)).lstrip())).lstrip())

    def reasoning(self) -> Delimiters | None:
        """Some templates show it only beside a call."""
        thinking = {"reasoning_content": _THOUGHT, "thinking": _THOUGHT}
        earlier = self._after_question([_saying(content=_TEXT), {"role": "user", "content": _RESULT}], False)
        for word, message in ((_TEXT, _saying(content=_TEXT)), (_NAME, _asking([ToolCall(_NAME, {})]))):
            before, _, after = self._after_question([message | thinking], False).partition(_THOUGHT)
            if first := MARKER.search(after := after.partition(word)[0]):
                opening = before.removeprefix(_shared_start(before, self.prompt, earlier or before)).strip()
                opening = opening or "".join(_ATOM.findall(before.rstrip())[-1:])
                rest = self.reply(**message).partition(word)[0].rpartition(first[0])[2]
                closing = after.removesuffix(rest).strip()
                return Delimiters(opening, closing) if closing and MARKER.search(opening) else None
        return None

    def _after_question(self, messages: list[Message], reply: bool) -> str:
        return self.rendered(messages, reply).partition(_QUESTION)[2]


def _shared_start(*texts: str) -> str:
    """It does not end within a marker."""
    return "".join(common_start(*map(_ATOM.findall, texts)))


def _after(reasoning: Delimiters | None, text: str) -> str:
    """Templates write empty reasoning where a message has none."""
    return text.rpartition(reasoning.close)[2] if reasoning else text


def _cut(text: str, *words: object) -> list[str]:
    """The text around and between the words. Raises ValueError unless each is there once, in order."""
    parts = []
    for word in words:
        before, text = text.split(str(word))
        parts.append(before)
    return [*parts, text]


def _call_format(write: Callable[[list[ToolCall]], str]) -> CallFormat | None:
    one = ToolCall(_NAME, {_KEY: _VALUE, _KEY_2: _NUMBER})
    try:
        opening, rest = _cut(write([one]), _NAME)
        if f'{{"{_KEY}":' in rest:
            middle, closing = rest.partition(f'{{"{_KEY}":')[0], _cut(rest, f"{_NUMBER}}}")[1]
            form = CallFormat(opening, middle, closing)
        else:
            form = _tagged_format(write)
    except ValueError:
        return None
    two = [one, replace(one, name=_NAME_2)]
    if _NAME_2 in (both := write(two)):
        up_to_second = both.partition(_NAME_2)[0].partition(str(_NUMBER))[2]
        form = replace(form, between=up_to_second.removeprefix(form.tags.other.close if form.tags else "}"))
    calls = two if form.between is not None else [one]
    is_same = _loosely(write_calls(form, calls)) == _loosely(write(calls))
    return form if is_same and form.opening and _ID not in repr(form) else None


def _loosely(text: str) -> str:
    """JSON's spacing and the kind of quotes may differ."""
    return text.replace(" ", "").replace("'", '"')


def _tagged_format(write: Callable[[list[ToolCall]], str]) -> CallFormat:
    def written(arguments: dict[str, Any]) -> str:
        return write([ToolCall(_NAME, arguments)])

    strings = written({_KEY: _VALUE, _KEY_2: _VALUE_2})
    opening, first, string_open, following, _, last = _cut(strings, _NAME, _KEY, _VALUE, _KEY_2, _VALUE_2)
    _, other_open, other_last = _cut(written({_KEY: _NUMBER}), _KEY, _NUMBER)
    middle = _shared_start(first, empty := _cut(written({}), _NAME)[1])
    before_key, closing = first.removeprefix(middle), empty.removeprefix(middle).lstrip()
    string = Delimiters(string_open, last.removesuffix(closing))
    separator = following.removeprefix(string.close).removesuffix(before_key)
    nested = written({_KEY: [_VALUE]})
    quote = string.close if f"[{string.close}{_VALUE}{string.close}]" in nested else None
    is_json = string.close in ("'", '"')
    if not (string.close.strip() and (quote or f'["{_VALUE}"]' in _loosely(nested))):
        raise ValueError("Values are written in some other way.")
    reordered = written({_KEY_2: _VALUE_2, _KEY: _VALUE})
    other = Delimiters(other_open, other_last.removesuffix(closing))
    tags = Tags(
        before_key, None if is_json else string, other, separator, None if is_json else quote, reordered == strings
    )
    return CallFormat(opening, middle, closing, tags=tags)
