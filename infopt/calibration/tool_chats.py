"""The bundled chats with tools, JSON and code. A model that is calibrated on prose alone gets worse at those."""

import json
from importlib import resources
from typing import Any

import yaml

from infopt.calibration.samples import Conversation
from infopt.runtime.decoding.text import Tokenizer


def tool_chats(tokenizer: Tokenizer | None) -> list[Conversation]:
    """None, unless the model's template takes tools. Each chat ends where the assistant should speak."""
    if not (tokenizer and tokenizer.has_chat_template and tokenizer.reply_format.shows_tools):
        return []
    bundled = yaml.safe_load(resources.files(__package__).joinpath("tool_chats.yaml").read_text("utf-8"))
    tools = {name: _tool(name, *described) for name, described in bundled["tools"].items()}
    is_parallel = tokenizer.reply_format.calls[0].between is not None
    return [
        Conversation(_messages(chat["turns"], is_parallel), [tools[name] for name in chat.get("tools", ())])
        for chat in bundled["chats"]
    ]


def _tool(name: str, description: str, parameters: dict[str, Any]) -> dict[str, Any]:
    properties = {
        key.rstrip("?"): {"type": each[0], "description": each[1]} if isinstance(each, list) else each
        for key, each in parameters.items()
    }
    schema = {"type": "object", "properties": properties, "required": [key for key in parameters if key[-1] != "?"]}
    return {"type": "function", "function": {"name": name, "description": description, "parameters": schema}}


def _messages(turns: list[Any], is_parallel: bool) -> list[dict[str, Any]]:
    messages: list[dict[str, Any]] = []
    for turn in turns:
        if isinstance(turn, str):
            messages.append({"role": "user", "content": turn})
            continue
        for together in [turn] if is_parallel else [[call] for call in turn]:
            calls: list[Any] = []
            messages.append({"role": "assistant", "content": "", "tool_calls": calls})
            for name, arguments, result in together:
                call_id = f"call{len(messages):05}"
                calls.append({"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}})
                text = result if isinstance(result, str) else json.dumps(result, ensure_ascii=False)
                messages.append({"role": "tool", "tool_call_id": call_id, "content": text})
    return messages
