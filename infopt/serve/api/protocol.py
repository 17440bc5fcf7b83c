"""Reads the bodies of OpenAI's completion requests, and formats errors as its API does."""

import gc
import itertools
import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from infopt.errors import ContextError, InfoptError, UsageError
from infopt.runtime.decoding.sampling import MAX_LOGPROBS, GenerationOptions
from infopt.runtime.inputs import MAX_SAMPLES, Prompt

Json = dict[str, Any]

MAX_BODY_BYTES = 4 * 2**20
MAX_CONTAINERS, MAX_DEPTH = 2**16, 64
"""How many objects and lists a body may hold, and how deeply nested."""
_UNTIL_FULL = 2**31

_Item = TypeVar("_Item")
_List = Annotated[list[_Item], Field(fail_fast=True)]
"""Describing every wrong item of a long list would take seconds and gigabytes."""

_IGNORED = {
    *("user", "metadata", "safety_identifier", "service_tier", "parallel_tool_calls"),
    *("prompt_cache_key", "prompt_cache_retention", "cache_prompt"),
}
"""These fields do not affect the output."""
_NO_OP_VALUES: dict[str, list[Any]] = {
    "best_of": [1],
    "chat_template_kwargs": [{}],
    "echo": [False],
    "frequency_penalty": [0],
    "function_call": ["none", "auto"],
    "functions": [[]],
    "length_penalty": [1],
    "logit_bias": [{}, []],
    "modalities": [["text"]],
    "presence_penalty": [0],
    "response_format": [{"type": "text"}],
    "skip_special_tokens": [True],
    "stop_token_ids": [[]],
    "store": [False],
    "suffix": [""],
    "tool_choice": ["none", "auto"],
    "tools": [[]],
    "use_beam_search": [False],
}
"""Unsupported fields that clients send by default. Only the listed values, which have no effect, are accepted."""
_SWITCHES = {"tools": "tool_choice", "functions": "function_call"}
"""The first field is ignored while the second is "none"."""


@dataclass
class ApiError(Exception):
    status: int
    message: str
    code: str | None = None
    param: str | None = None

    @classmethod
    def of(cls, error: Exception) -> "ApiError":
        if isinstance(error, ApiError):
            return error
        if isinstance(error, UsageError):
            return cls(400, str(error), "context_length_exceeded" if isinstance(error, ContextError) else None)
        return cls(500, str(error) if isinstance(error, InfoptError) else f"Internal error: {type(error).__name__}.")

    @property
    def body(self) -> Json:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        kind = "rate_limit_error" if self.status == 429 else kind
        return {"error": {"message": self.message, "type": kind, "param": self.param, "code": self.code}}


@dataclass(frozen=True)
class CompletionParams:
    """A validated API request: `samples` choices for each prompt."""

    prompts: list[Prompt]
    samples: int
    options: Json
    streams: bool = False

    @property
    def choices(self) -> int:
        return len(self.prompts) * self.samples


def whole(value: Any) -> Any:
    """JSON has one kind of number, and a data frame writes 12.0 in a column of integers that has gaps."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


@contextmanager
def _collector_paused() -> Iterator[None]:
    """JSON has no cycles, and searching a million new lists for them takes several times as long as parsing."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def parse_json(text: str | bytes) -> Any:
    def refuse(constant: str) -> None:
        raise ValueError(f"{constant} is not a number")

    try:
        with _collector_paused():
            found = json.loads(text, parse_constant=refuse)
    except ValueError as error:
        raise ApiError(400, f"This is not valid JSON: {error}.", "invalid_json") from None
    except RecursionError:
        raise _too_complex() from None
    level, room = [[found]], MAX_CONTAINERS
    for _ in range(MAX_DEPTH + 1):
        items = itertools.chain.from_iterable(each.values() if isinstance(each, dict) else each for each in level)
        level = list(itertools.islice((item for item in items if type(item) in (dict, list)), room + 1))
        if (room := room - len(level)) < 0:
            break
        if not level:
            return found
    raise _too_complex()


def _too_complex() -> ApiError:
    limits = f"{MAX_CONTAINERS:,} objects and lists, nested {MAX_DEPTH} deep"
    return ApiError(400, f"This JSON is past the limit of {limits}.", "invalid_json")


class _Part(BaseModel, frozen=True, strict=True):
    type: Literal["text"]
    text: str


class _Message(BaseModel, frozen=True, strict=True):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | _List[_Part]

    @model_validator(mode="before")
    @classmethod
    def _allow_null_assistant_content(cls, fields: Any) -> Any:
        is_null = isinstance(fields, dict) and fields.get("role") == "assistant" and fields.get("content") is None
        return fields | {"content": ""} if is_null else fields

    def plain(self) -> dict[str, str]:
        text = self.content if isinstance(self.content, str) else "\n".join(part.text for part in self.content)
        return {"role": "system" if self.role == "developer" else self.role, "content": text}


class _StreamOptions(BaseModel, frozen=True, strict=True):
    include_usage: bool | None = None


_Stop = Annotated[str, Field(max_length=256)]
_TokenId = Annotated[int, Field(ge=0)]
_BadWord = Annotated[_List[_TokenId], Field(min_length=1, max_length=32)]


def _does_nothing(name: str, fields: Json) -> bool:
    is_switched_off = name in _SWITCHES and fields.get(_SWITCHES[name]) == "none"
    return fields[name] is None or name in _IGNORED or fields[name] in _NO_OP_VALUES.get(name, ()) or is_switched_off


class Body(BaseModel):
    """An option that is left out or null comes from the model's generation config."""

    model_config = ConfigDict(frozen=True, strict=True, allow_inf_nan=False)
    default_tokens: ClassVar[int]

    model: str | None = None
    n: int = Field(1, ge=1, le=MAX_SAMPLES)
    max_tokens: int | None = Field(None, ge=-1)
    stop: _Stop | Annotated[_List[_Stop], Field(max_length=16)] | None = None
    seed: int | None = None
    temperature: float | None = Field(None, ge=0)
    top_p: float | None = Field(None, ge=0, le=1)
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    # OpenAI has none of the rest.
    top_k: int | None = Field(None, ge=-1)
    min_p: float | None = Field(None, ge=0, le=1)
    top_n_sigma: float | None = Field(None, ge=0)
    repetition_penalty: float | None = Field(None, ge=0.01, le=100)
    min_new_tokens: int | None = Field(None, ge=0)
    no_repeat_ngram_size: int | None = Field(None, ge=0, le=256)
    suppress_tokens: Annotated[_List[_TokenId], Field(max_length=2**15)] | None = None
    bad_words_ids: Annotated[_List[_BadWord], Field(max_length=1024)] | None = None
    ignore_eos: bool | None = None
    speculate: bool | None = None

    @classmethod
    def parse(cls, fields: Any) -> Self:
        if not isinstance(fields, dict):
            raise ApiError(400, "The body must be a JSON object.")
        given, known = {}, cls.model_fields
        for name, value in fields.items():
            if name in known and value is not None:
                given[name] = whole(value)
            elif not _does_nothing(name, fields):
                name = name[:100]
                raise ApiError(400, f"The parameter '{name}' is not supported.", "unsupported_parameter", name)
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            fault = max(error.errors(), key=lambda each: len(each["loc"]))  # Of a union, the branch that got furthest.
            name = str(fault["loc"][0]) if fault["loc"] else None
            place = ".".join(str(x) for x in fault["loc"] if x not in ("str", "constrained-str") and "[" not in str(x))
            cause = "Input should be an object" if fault["type"] == "model_type" else fault["msg"]
            raise ApiError(400, f"Bad '{place}': {cause}.", "invalid_value", name) from None

    def params(self, defaults: Json) -> CompletionParams:
        """`defaults` are options of `generate`."""
        options = {name: getattr(self, name, None) for name in GenerationOptions.model_fields} | self._own_options()
        if self.seed is not None:
            options["seed"] = self.seed % 2**64
        if self.stop is not None:
            options["stop"] = list(filter(None, [self.stop] if isinstance(self.stop, str) else self.stop))
        if self.top_k == -1:  # As for vLLM and llama.cpp, -1 is no limit.
            options["top_k"] = 0
        if options["max_new_tokens"] == -1:
            options["max_new_tokens"] = _UNTIL_FULL
        if self.top_p == 0:
            options["temperature"], options["top_p"] = 0, 1
        given = {name: value for name, value in options.items() if value is not None}
        params = CompletionParams(
            self._prompts(), self.n, {"max_new_tokens": self.default_tokens} | defaults | given, self.stream
        )
        if params.choices > MAX_SAMPLES:
            raise ApiError(400, f"A request may ask for {MAX_SAMPLES} choices, not {params.choices}.", param="prompt")
        return params

    def _prompts(self) -> list[Prompt]:
        raise NotImplementedError

    def _own_options(self) -> Json:
        return {"max_new_tokens": self.max_tokens}


class CompletionBody(Body):
    default_tokens = 16

    prompt: str | _List[int] | _List[str] | _List[_List[int]]
    logprobs: int | None = Field(None, ge=0, le=MAX_LOGPROBS)

    def _prompts(self) -> list[Prompt]:
        prompt: Any = self.prompt
        return prompt if isinstance(prompt, list) and prompt and not isinstance(prompt[0], int) else [prompt]


class ChatBody(Body):
    default_tokens = _UNTIL_FULL

    messages: _List[_Message] = Field(min_length=1)
    max_completion_tokens: int | None = Field(None, ge=-1)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_LOGPROBS)
    continue_final_message: bool | None = None
    add_generation_prompt: bool | None = None
    """vLLM needs it turned off to continue a message, so its clients send both."""

    def _prompts(self) -> list[Prompt]:
        return [[message.plain() for message in self.messages]]

    def _own_options(self) -> Json:
        if self.top_logprobs and not self.logprobs:
            raise ApiError(400, "'top_logprobs' needs 'logprobs' to be true.", "invalid_value", "top_logprobs")
        if self.add_generation_prompt == bool(self.continue_final_message):
            fault = "'add_generation_prompt' must be false with 'continue_final_message', and true without it."
            raise ApiError(400, fault, "invalid_value", "add_generation_prompt")
        most = self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens
        return {"max_new_tokens": most, "logprobs": self.top_logprobs if self.logprobs else None}


ROUTES: dict[str, type[Body]] = {"/v1/chat/completions": ChatBody, "/v1/completions": CompletionBody}
