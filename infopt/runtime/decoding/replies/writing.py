"""Writes tools, calls and results into a chat's messages, where the model's template would leave them out."""

import hashlib
import json
import re
from collections.abc import Sequence
from typing import Any

from infopt.artifact.reply_format import CallFormat, ReplyFormat, Tags
from infopt.runtime.decoding.messages import Message, with_parts_joined
from infopt.runtime.decoding.replies.tools import Tool, ToolCall

_SHORT_ID = re.compile("[A-Za-z0-9]{9}")


def short_id(seed: str) -> str:
    return hashlib.sha256(seed.encode(errors="replace")).hexdigest()[:9]


def write_calls(form: CallFormat, calls: Sequence[ToolCall]) -> str:
    between = form.closing + form.opening if form.between is None else form.between
    written = (call.name + form.middle + _arguments(call.arguments, form.tags) for call in calls)
    return form.opening + between.join(written) + form.closing


def _arguments(arguments: Any, tags: Tags | None) -> str:
    if tags is None or not isinstance(arguments, dict):
        return _json(arguments)
    written = []
    for key, value in arguments.items():
        if tags.string and isinstance(value, str):
            written.append(f"{tags.before_key}{key}{tags.string.open}{value}{tags.string.close}")
        else:
            written.append(f"{tags.before_key}{key}{tags.other.open}{_json(value)}{tags.other.close}")
    return tags.separator.join(written)


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def for_template(messages: list[Message], tools: list[Tool], form: ReplyFormat) -> list[Message]:
    if form.needs_short_ids:
        messages = list(map(_with_short_ids, messages))
    if not form.shows_calls:
        messages = [_with_calls_as_text(each, form.calls[0]) if each.get("tool_calls") else each for each in messages]
    if not form.shows_results:
        messages = _with_results_from_user(messages)
    if tools and not form.shows_tools:
        messages = _with_tools_described(messages, tools, form.calls[0])
    return messages


def _text(message: Message) -> str:
    content = with_parts_joined(message)["content"]
    return content if isinstance(content, str) else _json(content)


def _with_short_ids(message: Message) -> Message:
    def shortened(fields: dict[str, Any], key: str) -> dict[str, Any]:
        given = str(fields.get(key))
        return fields | {key: given if _SHORT_ID.fullmatch(given) else short_id(given)}

    if message.get("tool_calls"):
        return message | {"tool_calls": [shortened(call, "id") for call in message["tool_calls"]]}
    return shortened(message, "tool_call_id") if message["role"] == "tool" else message


def _with_calls_as_text(message: Message, form: CallFormat) -> Message:
    functions = [call.get("function", call) for call in message["tool_calls"]]
    calls = write_calls(form, [ToolCall(each["name"], each.get("arguments", {})) for each in functions])
    rest = {key: value for key, value in message.items() if key != "tool_calls"}
    return rest | {"content": f"{text}\n{calls}" if (text := _text(message)) else calls}


def _with_results_from_user(messages: list[Message]) -> list[Message]:
    """Results in a row become one message, since many templates insist that roles alternate."""
    changed: list[Message] = []
    for before, message in zip([{"role": ""}, *messages], messages, strict=False):
        text = f"<tool_response>\n{_text(message)}\n</tool_response>" if message["role"] == "tool" else None
        if before["role"] == "tool" and message["role"] in ("tool", "user"):
            changed[-1]["content"] += f"\n{text or _text(message)}"
        else:
            changed.append(message if text is None else {"role": "user", "content": text})
    return changed


def _with_tools_described(messages: list[Message], tools: list[Tool], form: CallFormat) -> list[Message]:
    """In the first message, since not every template takes one from the system."""
    listing = "\n".join(_json(tool["function"]) for tool in tools)
    example = write_calls(form, [ToolCall("tool_name", {"argument_name": "value"})])
    description = f"You can call these tools:\n{listing}\n\nTo call one, reply like this:\n{example}"
    first, *rest = messages
    parts = (_text(first), description) if first["role"] == "system" else (description, _text(first))
    return [first | {"content": "\n\n".join(parts)}, *rest]
