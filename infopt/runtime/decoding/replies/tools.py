"""The tools that a chat offers, in OpenAI's shape, and the calls that a model makes to them."""

import json
import re
import reprlib
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from infopt.errors import UsageError, unknown

MAX_TOOLS, MAX_CHARACTERS = 512, 2**20
_NAME = re.compile(r"[\w.:/-]{1,128}")

Tool = dict[str, Any]


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: dict[str, Any]
    id: str = field(default="", compare=False)
    """For the `tool_call_id` of the message that gives the result."""

    def as_dict(self) -> dict[str, Any]:
        """As a message's `tool_calls` has it."""
        return {"id": self.id, "type": "function", "function": {"name": self.name, "arguments": self.arguments}}


@dataclass(frozen=True)
class ToolChoice:
    parameters: dict[str, Any]
    """The schema of each tool that may be called, by its name."""
    is_required: bool
    is_parallel: bool


def checked_tools(tools: Sequence[Any]) -> list[Tool]:
    """Each with the description and the parameters that templates expect."""
    if len(tools) > MAX_TOOLS:
        raise UsageError(f"There are {len(tools):,} tools, and the limit is {MAX_TOOLS}.")
    if (size := len(json.dumps(tools, ensure_ascii=False))) > MAX_CHARACTERS:
        raise UsageError(f"The tools have {size:,} characters of JSON, and the limit is {MAX_CHARACTERS:,}.")
    checked = [_checked(tool, number) for number, tool in enumerate(tools)]
    if repeated := [name for name, count in Counter(each["function"]["name"] for each in checked).items() if count > 1]:
        raise UsageError(f"Two tools are named '{repeated[0]}'.")
    return checked


def _checked(tool: Any, number: int) -> Tool:
    function = tool.get("function") if isinstance(tool, Mapping) and tool.get("type") == "function" else None
    if not isinstance(function, Mapping):
        shape = "{'type': 'function', 'function': {'name': ..., 'description': ..., 'parameters': SCHEMA}}"
        raise UsageError(f"tools[{number}] must be like {shape}. No other type of tool is supported.")
    function = {key: value for key, value in function.items() if value is not None}
    if not (isinstance(name := function.get("name"), str) and _NAME.fullmatch(name)):
        raise UsageError(f"The name of tools[{number}] must be 1 to 128 letters, digits or any of _ . : / -")
    if stray := function.keys() - {"name", "description", "parameters", "strict", "return"}:
        raise unknown("field", str(min(stray, key=str))[:100], ["name", "description", "parameters"], f" in '{name}'")
    function.setdefault("description", "")
    parameters = function.setdefault("parameters", {"type": "object", "properties": {}})
    if not isinstance(function["description"], str):
        raise UsageError(f"The description of the tool '{name}' must be a string.")
    if not isinstance(parameters, Mapping) or parameters.get("type", "object") != "object":
        raise UsageError(f"The parameters of the tool '{name}' must be a JSON Schema whose 'type' is 'object'.")
    return {"type": "function", "function": function}


def tool_choice(tools: list[Tool], choice: Any, is_parallel: bool) -> ToolChoice | None:
    """`choice` is "auto", "required", or a tool, by its name or in OpenAI's shape."""
    parameters = {tool["function"]["name"]: tool["function"]["parameters"] for tool in tools}
    if choice == "auto":
        return ToolChoice(parameters, False, is_parallel) if tools else None
    if not tools:
        raise UsageError("This tool_choice needs tools, and there are none.")
    if choice == "required":
        return ToolChoice(parameters, True, is_parallel)
    function = choice.get("function") if isinstance(choice, Mapping) else {"name": choice}
    if not (isinstance(function, Mapping) and isinstance(name := function.get("name"), str)):
        shapes = "'none', 'auto', 'required' or {'type': 'function', 'function': {'name': NAME}}"
        raise UsageError(f"tool_choice must be {shapes}, not {reprlib.repr(choice)}.")
    if name not in parameters:
        raise unknown("tool", name[:128], parameters, " in tool_choice")
    return ToolChoice({name: parameters[name]}, True, False)
