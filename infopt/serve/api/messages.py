"""Anthropic's `/v1/messages`, as a chat completion."""

import uuid
from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from infopt.runtime.decoding.replies.pieces import Block
from infopt.serve.api.completions import ChatBody
from infopt.serve.api.protocol import ApiError, Body, CompletionParams, Items, Json, Part
from infopt.serve.api.reply import BlockReply
from infopt.serve.api.request_group import Delta, Usage

_ERROR_TYPES = {401: "authentication_error", 404: "not_found_error", 413: "request_too_large", 429: "rate_limit_error"}
_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use", None: None}
_SIGNATURE = "unsigned"
"""Nothing checks it. Without one, some clients send the reasoning back as text."""


def error_body(error: ApiError) -> Json:
    kind = _ERROR_TYPES.get(error.status, "api_error" if error.status >= 500 else "invalid_request_error")
    return {"type": "error", "error": {"type": kind, "message": error.message}}


class _Text(Part, frozen=True):
    type: Literal["text"]
    text: str


class _Thinking(Part, frozen=True):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""


class _ToolUse(Part, frozen=True):
    type: Literal["tool_use"]
    id: str
    name: str
    input: Json


class _ToolResult(Part, frozen=True):
    type: Literal["tool_result"]
    tool_use_id: str
    content: str | Items[_Text] = ""
    is_error: bool | None = None


def _text(content: str | list[Any]) -> str:
    return content if isinstance(content, str) else "\n".join(each.text for each in content if isinstance(each, _Text))


class _Message(Part, frozen=True):
    role: Literal["system", "user", "assistant"]
    content: str | Items[Annotated[_Text | _Thinking | _ToolUse | _ToolResult, Field(discriminator="type")]]

    def as_chat(self) -> Iterator[Json]:
        """Each result of a tool becomes a message of its own."""
        given, text = [] if isinstance(self.content, str) else self.content, _text(self.content)
        for result in (results := [each for each in given if isinstance(each, _ToolResult)]):
            content = "Error: " * bool(result.is_error) + _text(result.content)
            yield {"role": "tool", "tool_call_id": result.tool_use_id, "content": content}
        thinking = "\n".join(each.thinking for each in given if isinstance(each, _Thinking))
        uses = [each for each in given if isinstance(each, _ToolUse)]
        calls = [{"id": use.id, "function": {"name": use.name, "arguments": use.input}} for use in uses]
        if text or not results:
            yield {"role": self.role, "content": text, "reasoning_content": thinking or None, "tool_calls": calls}


class _Tool(Part, frozen=True):
    type: Literal["custom"] | None = None
    name: str
    description: str = ""
    input_schema: Json


class _ToolChoice(Part, frozen=True):
    type: Literal["none", "auto", "any", "tool"]
    name: str = ""
    disable_parallel_tool_use: bool = False

    def as_chat(self) -> Json:
        named = {"any": "required", "tool": {"type": "function", "function": {"name": self.name}}}
        choice = named.get(self.type, self.type)
        return {"tool_choice": choice, "parallel_tool_calls": not self.disable_parallel_tool_use}


class _ThinkingSetting(Part, frozen=True):
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: int | None = Field(None, ge=0)


class _Format(Part, frozen=True):
    type: Literal["json_schema"]
    json_schema: Json = Field(alias="schema")


class _OutputConfig(Part, frozen=True):
    format: _Format | None = None
    effort: str | None = None


class CountedBody(Body):
    """That of `/v1/messages/count_tokens`."""

    ignored: ClassVar[set[str]] = Body.ignored | {"cache_control"}

    messages: Items[_Message] = Field(min_length=1)
    system: str | Items[_Text] = ""
    tools: Items[_Tool] = Field([])
    tool_choice: _ToolChoice = _ToolChoice(type="auto")
    thinking: _ThinkingSetting | None = None
    output_config: _OutputConfig = _OutputConfig()
    # Anthropic has no such field.
    chat_template_kwargs: Json = Field({})

    def params(self, defaults: Json) -> CompletionParams:
        return ChatBody.parse(self._as_chat()).params(defaults)

    def _as_chat(self) -> Json:
        system = [{"role": "system", "content": text}] if (text := _text(self.system)) else []
        messages = [*system, *(each for message in self.messages for each in message.as_chat())]
        functions = [{"name": x.name, "description": x.description, "parameters": x.input_schema} for x in self.tools]
        thinking = {"enable_thinking": self.thinking.type != "disabled"} if self.thinking else {}
        return self.tool_choice.as_chat() | {
            "messages": messages,
            "continue_final_message": messages[-1]["role"] == "assistant",
            "tools": [{"type": "function", "function": function} for function in functions] or None,
            "schema": self.output_config.format and self.output_config.format.json_schema,
            "reasoning_effort": self.output_config.effort,
            "reasoning_budget": self.thinking and self.thinking.budget_tokens,
            "chat_template_kwargs": thinking | self.chat_template_kwargs,
        }


class MessagesBody(CountedBody):
    max_tokens: int = Field(ge=0)
    stop_sequences: Items[Annotated[str, Field(max_length=256)]] | None = Field(None, max_length=16)
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None

    def _as_chat(self) -> Json:
        same = self.model_dump(include={"max_tokens", "temperature", "top_p", "top_k", "stream"})
        return super()._as_chat() | same | {"stop": self.stop_sequences}


class MessagesReply(BlockReply):
    def __init__(self, body: MessagesBody, model_name: str) -> None:
        super().__init__()
        self._head = {"id": f"msg_{uuid.uuid4().hex}", "type": "message", "role": "assistant", "model": model_name}

    def error_event(self, error: ApiError) -> bytes:
        return self._event(error_body(error))

    def _finished(self, last: Delta, usage: Usage) -> Json:
        return self._head | {"content": list(map(_content, self._blocks)), "usage": _usage(usage)} | _stop(last)

    def _begin(self, usage: Usage) -> Iterator[Json]:
        yield {"type": "message_start", "message": self._finished(Delta(0, [], None, None), usage)}

    def _open(self, index: int, block: Block) -> Iterator[Json]:
        if block.kind != "call":
            yield {"type": "content_block_start", "index": index, "content_block": _content(block)}

    def _addition(self, index: int, block: Block, text: str) -> Iterator[Json]:
        if block.kind != "call":
            field = "text" if block.kind == "text" else "thinking"
            yield _delta(index, {"type": f"{field}_delta", field: text})

    def _close(self, index: int, block: Block) -> Iterator[Json]:
        """A call is sent only now, since Anthropic's clients would complete the JSON of one that is cut off."""
        if block.is_cut_off:
            return
        if block.kind == "call":
            yield {"type": "content_block_start", "index": index, "content_block": _content(block) | {"input": {}}}
            yield _delta(index, {"type": "input_json_delta", "partial_json": block.text})
        elif block.kind == "reasoning":
            yield _delta(index, {"type": "signature_delta", "signature": _SIGNATURE})
        yield {"type": "content_block_stop", "index": index}

    def _end(self, last: Delta, usage: Usage) -> Iterator[Json]:
        yield {"type": "message_delta", "delta": _stop(last), "usage": _usage(usage)}
        yield {"type": "message_stop"}


def _delta(index: int, delta: Json) -> Json:
    return {"type": "content_block_delta", "index": index, "delta": delta}


def _content(block: Block) -> Json:
    if call := block.call:
        return {"type": "tool_use", "id": call.id, "name": call.name, "input": call.arguments}
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": _SIGNATURE}
    return {"type": "text", "text": block.text}


def _stop(last: Delta) -> Json:
    reason = "stop_sequence" if last.stop_string else _STOP_REASONS[last.finish_reason]
    return {"stop_reason": reason, "stop_sequence": last.stop_string}


def _usage(usage: Usage) -> Json:
    return {
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,
        "cache_read_input_tokens": usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.completion_tokens,
    }
