"""Checks chat messages, and makes plain data of them for a template."""

import contextlib
import json
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from infopt.errors import ContextError, UsageError
from infopt.runtime.decoding.replies.tools import ToolCall

Messages = Sequence[Mapping[str, Any]]
Message = dict[str, Any]

MAX_DEPTH = 64
MOST_CHARACTERS_PER_TOKEN = 256
"""Text that is longer than the context could hold at this rate is refused without being read."""
_VALUE_CHARACTERS = 16
"""What each value counts as, besides its text."""
_REASONING = ("reasoning_content", "thinking", "reasoning")


def checked_messages(messages: Messages, context: int | None) -> list[Message]:
    """Copies, as transformers gives them to a template: of JSON's types, with no field that is None."""
    if context and len(messages) > context:
        raise ContextError(f"The chat's {len(messages):,} messages cannot fit {context} tokens.")
    return list(map(_complete, plain_data(list(messages), context)))


def plain_data(given: Any, context: int | None) -> Any:
    """A copy that has only JSON's types."""
    room = context * MOST_CHARACTERS_PER_TOKEN if context else math.inf

    def copy(value: Any, depth: int) -> Any:
        nonlocal room
        if (room := room - _VALUE_CHARACTERS - (len(value) if isinstance(value, str) else 0)) < 0:
            raise ContextError(f"The chat's messages cannot fit {context} tokens.")
        if depth > MAX_DEPTH:
            raise UsageError(f"A chat's message, tool or template variable is nested more than {MAX_DEPTH} deep.")
        if isinstance(value, ToolCall):
            value = value.as_dict()
        if hasattr(value, "model_dump"):  # Such as a tool call from OpenAI's client.
            value = value.model_dump()
        if isinstance(value, Mapping):
            return {copy(key, depth + 1): copy(item, depth + 1) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [copy(item, depth + 1) for item in value]
        if isinstance(value, str):
            return str.__str__(value)  # A string enum's value, not its name.
        return value if value is None or isinstance(value, int | float) else str(value)

    return copy(given, -1)


def _complete(given: Any) -> Message:
    message = {key: value for key, value in given.items() if value is not None} if isinstance(given, dict) else {}
    if message.get("role") == "assistant" and ("content" in given or "tool_calls" in message):
        message.setdefault("content", "")
    if not (isinstance(message.get("role"), str) and "content" in message):
        raise UsageError("Each chat message needs a 'role' and a 'content'. Only the assistant's content may be None.")
    if reasoning := [message[name] for name in _REASONING if name in message]:  # Templates read one name or another.
        message = {"thinking": reasoning[0], **message, "reasoning_content": reasoning[0]}
    if "tool_calls" in message:
        if not isinstance(calls := message.pop("tool_calls"), list):
            raise UsageError("A message's 'tool_calls' must be a list.")
        message |= {"tool_calls": list(map(_complete_call, calls))} if calls else {}
    return message


def _complete_call(call: Any) -> dict[str, Any]:
    """OpenAI's clients send the arguments as JSON, and templates expect an object."""
    function = call.get("function", call) if isinstance(call, dict) else None
    if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
        raise UsageError("Each of a message's 'tool_calls' needs a 'function' with a 'name' and 'arguments'.")
    if isinstance(arguments := function.setdefault("arguments", {}), str):
        with contextlib.suppress(ValueError, RecursionError):  # Text that is not JSON is shown to the model as it is.
            function["arguments"] = plain_data(json.loads(arguments or "{}"), None)
    return call


def with_parts(message: Message) -> Message:
    """A string becomes a list of one text part."""
    content = message["content"]
    return message | {"content": [{"type": "text", "text": content}]} if isinstance(content, str) else message


def with_parts_joined(message: Message) -> Message:
    """A list of text parts becomes a string, with a line for each. A tool's other lists are data, and stay."""
    if not isinstance(parts := message["content"], list):
        return message
    if all(
        isinstance(part, dict) and part.get("type") == "text" and isinstance(part.get("text"), str) for part in parts
    ):
        return message | {"content": "\n".join(part["text"] for part in parts)}
    if message["role"] in ("system", "user", "assistant"):
        raise UsageError("A message's content is a string, or a list of parts like {'type': 'text', 'text': 'Hi'}.")
    return message


def strings_in(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list | tuple):
        for item in value.items() if isinstance(value, dict) else value:
            yield from strings_in(item)


def map_strings(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {map_strings(key, change): map_strings(item, change) for key, item in value.items()}
    if isinstance(value, list):
        return [map_strings(item, change) for item in value]
    return change(value) if isinstance(value, str) else value
