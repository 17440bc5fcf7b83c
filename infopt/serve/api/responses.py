"""OpenAI's `/v1/responses`, as a chat completion. Nothing is stored, so each request brings the whole conversation."""

import itertools
import time
import uuid
from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field

from infopt.runtime.decoding.replies.pieces import Block
from infopt.serve.api.completions import ChatBody
from infopt.serve.api.protocol import ApiError, Body, CompletionParams, Items, Json, Part
from infopt.serve.api.reply import BlockReply
from infopt.serve.api.request_group import Delta, Usage

_STATEFUL = ("previous_response_id", "conversation", "store")


class _Text(Part, frozen=True):
    type: Literal["input_text", "output_text", "reasoning_text", "summary_text"]
    text: str


def _text(content: str | list[_Text]) -> str:
    return content if isinstance(content, str) else "\n".join(each.text for each in content)


class _Message(Part, frozen=True):
    type: Literal["message"]
    role: Literal["system", "developer", "user", "assistant"]
    content: str | Items[_Text]


class _Reasoning(Part, frozen=True):
    type: Literal["reasoning"]
    content: Items[_Text] | None = None
    summary: Items[_Text] = Field([])


class _Call(Part, frozen=True):
    type: Literal["function_call"]
    call_id: str
    name: str
    arguments: str


class _CallOutput(Part, frozen=True):
    type: Literal["function_call_output"]
    call_id: str
    output: str | Items[_Text]


_Item = Annotated[
    _Message | _Reasoning | _Call | _CallOutput,
    Field(discriminator="type"),
    BeforeValidator(lambda item: {"type": "message"} | item if isinstance(item, dict) else item),
]


class _Tool(Part, frozen=True):
    type: Literal["function"]
    name: str
    description: str | None = None
    parameters: Json | None = None


class _NamedChoice(Part, frozen=True):
    type: Literal["function"]
    name: str


class _TextSetting(Part, frozen=True):
    format: Json | None = None


class _ReasoningSetting(Part, frozen=True):
    effort: str | None = None


class ResponsesBody(Body):
    ignored: ClassVar[set[str]] = Body.ignored | {"stream_options"}
    no_op_values: ClassVar[dict[str, list[Any]]] = {
        "background": [False],
        "include": [[], ["reasoning.encrypted_content"]],
        "store": [False],
        "top_logprobs": [0],
        "truncation": ["disabled"],
    }

    input: str | Items[_Item] = Field(min_length=1)
    instructions: str | None = None
    max_output_tokens: int | None = Field(None, ge=0)
    temperature: float | None = None
    top_p: float | None = None
    tools: Items[_Tool] = Field([])
    tool_choice: Literal["none", "auto", "required"] | _NamedChoice = "auto"
    parallel_tool_calls: bool = True
    text: _TextSetting = _TextSetting()
    reasoning: _ReasoningSetting = _ReasoningSetting()
    # OpenAI has none of the rest.
    seed: int | None = None
    reasoning_budget: int | None = None
    chat_template_kwargs: Json | None = None

    @classmethod
    def does_nothing(cls, name: str, fields: Json) -> bool:
        if name in _STATEFUL and fields[name]:
            advice = "This server stores nothing, so send the whole conversation as 'input'."
            raise ApiError(400, f"The parameter '{name}' is not supported. {advice}", "unsupported_parameter", name)
        return super().does_nothing(name, fields)

    def params(self, defaults: Json) -> CompletionParams:
        same = {"temperature", "top_p", "stream", "parallel_tool_calls", "seed", "reasoning_budget"}
        functions, choice = [tool.model_dump(exclude={"type"}) for tool in self.tools], self.tool_choice
        chat = self.model_dump(include=same) | {
            "messages": self._messages(),
            "max_tokens": self.max_output_tokens,
            "tools": [{"type": "function", "function": function} for function in functions] or None,
            "tool_choice": choice if isinstance(choice, str) else {"function": {"name": choice.name}},
            "response_format": self.text.format,
            "reasoning_effort": self.reasoning.effort,
            "chat_template_kwargs": self.chat_template_kwargs,
        }
        return ChatBody.parse(chat).params(defaults)

    def _messages(self) -> list[Json]:
        """The assistant's reasoning, text and calls are items in a row, and make one message."""
        messages: list[Json] = [{"role": "system", "content": self.instructions}] if self.instructions else []
        if isinstance(self.input, str):
            return [*messages, {"role": "user", "content": self.input}]
        for item in self.input:
            if isinstance(item, _CallOutput):
                messages.append({"role": "tool", "tool_call_id": item.call_id, "content": _text(item.output)})
            elif isinstance(item, _Message) and item.role != "assistant":
                messages.append({"role": item.role, "content": _text(item.content)})
            else:
                if not messages or messages[-1]["role"] != "assistant":
                    messages.append({"role": "assistant", "content": "", "tool_calls": []})
                _add_to_turn(messages[-1], item)
        return messages


def _add_to_turn(turn: Json, item: _Message | _Reasoning | _Call) -> None:
    if isinstance(item, _Call):
        turn["tool_calls"].append({"id": item.call_id, "function": {"name": item.name, "arguments": item.arguments}})
    elif isinstance(item, _Reasoning):
        turn["reasoning_content"] = _text(item.content or item.summary) or None
    else:
        turn["content"] += "\n" * bool(turn["content"]) + _text(item.content)


_PARTS = {"text": "output_text", "reasoning": "reasoning_text", "call": "function_call_arguments"}
_ID_PREFIXES = {"text": "msg", "reasoning": "rs", "call": "fc"}


class ResponsesReply(BlockReply):
    def __init__(self, body: ResponsesBody, model_name: str) -> None:
        super().__init__()
        self._id, self._numbers = uuid.uuid4().hex, itertools.count()
        head = {"id": f"resp_{self._id}", "object": "response", "created_at": int(time.time()), "model": model_name}
        settings = {"instructions", "max_output_tokens", "temperature", "top_p", "tools", "tool_choice"}
        self._head = head | body.model_dump(include={*settings, "parallel_tool_calls"}) | {"store": False}

    def error_event(self, error: ApiError) -> bytes:
        failure = {"status": "failed", "output": [], "error": {"code": "server_error", "message": error.message}}
        return self._event({"type": "response.failed", "response": self._head | failure, **error.body})

    def _event(self, content: Json) -> bytes:
        return super()._event(content | {"sequence_number": next(self._numbers)})

    def _finished(self, last: Delta, usage: Usage) -> Json:
        is_cut = last.finish_reason == "length"
        return self._head | {
            "status": "incomplete" if is_cut else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "error": None,
            "output": [self._item(*each) for each in enumerate(self._blocks) if not each[1].is_cut_off],
            "usage": {
                "input_tokens": usage.prompt_tokens,
                "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
                "output_tokens": usage.completion_tokens,
                "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
                "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            },
        }

    def _begin(self, usage: Usage) -> Iterator[Json]:
        for stage in ("created", "in_progress"):
            yield {"type": f"response.{stage}", "response": self._head | {"status": "in_progress", "output": []}}

    def _open(self, index: int, block: Block) -> Iterator[Json]:
        item: Json = (
            self._item(index, block) | {"status": "in_progress"} | ({} if block.kind == "call" else {"content": []})
        )
        yield {"type": "response.output_item.added", "output_index": index, "item": item}
        if block.kind != "call":
            yield {"type": "response.content_part.added", **self._place(index, block), "part": _part(block)}

    def _addition(self, index: int, block: Block, text: str) -> Iterator[Json]:
        yield {"type": f"response.{_PARTS[block.kind]}.delta", **self._place(index, block), "delta": text}

    def _close(self, index: int, block: Block) -> Iterator[Json]:
        if block.is_cut_off:  # Clients run a call as soon as its item is done.
            return
        place = self._place(index, block)
        whole = {"name": block.name, "arguments": block.text} if block.kind == "call" else {"text": block.text}
        yield {"type": f"response.{_PARTS[block.kind]}.done", **place, **whole}
        if block.kind != "call":
            yield {"type": "response.content_part.done", **place, "part": _part(block)}
        yield {"type": "response.output_item.done", "output_index": index, "item": self._item(index, block)}

    def _end(self, last: Delta, usage: Usage) -> Iterator[Json]:
        response = self._finished(last, usage)
        yield {"type": f"response.{response['status']}", "response": response}

    def _item_id(self, index: int, block: Block) -> str:
        return f"{_ID_PREFIXES[block.kind]}_{self._id}{index}"

    def _place(self, index: int, block: Block) -> Json:
        own: Json = {"text": {"content_index": 0, "logprobs": []}, "reasoning": {"content_index": 0}, "call": {}}
        return {"item_id": self._item_id(index, block), "output_index": index} | own[block.kind]

    def _item(self, index: int, block: Block) -> Json:
        head = {"id": self._item_id(index, block), "status": "completed"}
        if block.kind == "call":
            call = {"call_id": block.call_id, "name": block.name, "arguments": block.text}
            return head | {"type": "function_call"} | call
        if block.kind == "reasoning":
            return head | {"type": "reasoning", "summary": [], "content": [_part(block)]}
        return head | {"type": "message", "role": "assistant", "content": [_part(block)]}


def _part(block: Block) -> Json:
    return {"type": _PARTS[block.kind], "text": block.text} | ({"annotations": []} if block.kind == "text" else {})
