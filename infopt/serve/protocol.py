"""Reads the bodies of OpenAI's completion requests, and puts errors in its shape."""

import json
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from infopt.errors import ContextError, InfoptError, UsageError
from infopt.model import MAX_SAMPLES, Prompt
from infopt.runtime.sampling import MAX_LOGPROBS, GenerationOptions

Json = dict[str, Any]

_IGNORED = {"user", "metadata", "safety_identifier", "prompt_cache_key", "service_tier", "parallel_tool_calls"}
"""These have no bearing on an answer."""
_ONLY_NEUTRAL: dict[str, list[Any]] = {
    "best_of": [1],
    "echo": [False],
    "frequency_penalty": [0],
    "logit_bias": [{}],
    "modalities": [["text"]],
    "presence_penalty": [0],
    "response_format": [{"type": "text"}],
    "store": [False],
    "suffix": [""],
    "tool_choice": ["none", "auto"],
    "tools": [[]],
}
"""Clients send these unasked. They are not supported, but for the values at which they do nothing."""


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
class Job:
    """What a request asks of the model: `samples` choices for each prompt."""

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


def parse_json(text: str | bytes) -> Any:
    def refuse(constant: str) -> None:
        raise ValueError(f"{constant} is not a number")

    try:
        return json.loads(text, parse_constant=refuse)
    except (ValueError, RecursionError) as error:
        raise ApiError(400, f"This is not valid JSON: {error}.", "invalid_json") from None


class _Part(BaseModel, frozen=True, strict=True):
    type: Literal["text"]
    text: str


class _Message(BaseModel, frozen=True, strict=True):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[_Part]

    def plain(self) -> dict[str, str]:
        text = self.content if isinstance(self.content, str) else "\n".join(part.text for part in self.content)
        return {"role": "system" if self.role == "developer" else self.role, "content": text}


class _StreamOptions(BaseModel, frozen=True, strict=True):
    include_usage: bool | None = None


_Stop = Annotated[str, Field(min_length=1, max_length=256)]


class Body(BaseModel):
    """An option that is left out or null comes from the model's generation config."""

    model_config = ConfigDict(frozen=True, strict=True, extra="forbid", allow_inf_nan=False)
    default_tokens: ClassVar[int]

    model: str | None = None
    n: int = Field(1, ge=1, le=MAX_SAMPLES)
    max_tokens: int | None = Field(None, ge=0)
    stop: _Stop | Annotated[list[_Stop], Field(max_length=16)] | None = None
    seed: int | None = None
    temperature: float | None = Field(None, ge=0)
    top_p: float | None = Field(None, ge=0, le=1)
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    # OpenAI has none of the rest.
    top_k: int | None = Field(None, ge=0)
    min_p: float | None = Field(None, ge=0, le=1)
    top_n_sigma: float | None = Field(None, ge=0)
    repetition_penalty: float | None = Field(None, ge=0.01, le=100)
    ignore_eos: bool | None = None
    speculate: bool | None = None

    @classmethod
    def parse(cls, fields: Any) -> Self:
        if not isinstance(fields, dict):
            raise ApiError(400, "The body must be a JSON object.")
        given = {
            name: whole(value)
            for name, value in fields.items()
            if value is not None and name not in _IGNORED and value not in _ONLY_NEUTRAL.get(name, ())
        }
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            fault = max(error.errors(), key=lambda each: len(each["loc"]))  # Of a union, the branch that got furthest.
            name = str(fault["loc"][0]) if fault["loc"] else None
            if fault["type"] == "extra_forbidden":
                raise ApiError(
                    400, f"The parameter '{name}' is not supported.", "unsupported_parameter", name
                ) from None
            place = ".".join(str(x) for x in fault["loc"] if x not in ("str", "constrained-str") and "[" not in str(x))
            raise ApiError(400, f"Bad '{place}': {fault['msg']}.", "invalid_value", name) from None

    def job(self, defaults: Json) -> Job:
        """`defaults` are options of `generate`."""
        options = {name: getattr(self, name, None) for name in GenerationOptions.model_fields} | self._own_options()
        if self.seed is not None:
            options["seed"] = self.seed % 2**64
        if self.top_p == 0:
            options["temperature"], options["top_p"] = 0, 1
        given = {name: value for name, value in options.items() if value is not None}
        job = Job(self._prompts(), self.n, {"max_new_tokens": self.default_tokens} | defaults | given, self.stream)
        if job.choices > MAX_SAMPLES:
            raise ApiError(400, f"A request may ask for {MAX_SAMPLES} choices, not {job.choices}.", param="prompt")
        return job

    def _prompts(self) -> list[Prompt]:
        raise NotImplementedError

    def _own_options(self) -> Json:
        return {"max_new_tokens": self.max_tokens}


class CompletionBody(Body):
    default_tokens = 16

    prompt: str | list[int] | list[str] | list[list[int]]
    logprobs: int | None = Field(None, ge=0, le=MAX_LOGPROBS)

    def _prompts(self) -> list[Prompt]:
        prompt: Any = self.prompt
        return prompt if isinstance(prompt, list) and prompt and not isinstance(prompt[0], int) else [prompt]


class ChatBody(Body):
    default_tokens = 2**31  # Until the context is full.

    messages: list[_Message] = Field(min_length=1)
    max_completion_tokens: int | None = Field(None, ge=0)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_LOGPROBS)

    def _prompts(self) -> list[Prompt]:
        return [[message.plain() for message in self.messages]]

    def _own_options(self) -> Json:
        if self.top_logprobs and not self.logprobs:
            raise ApiError(400, "'top_logprobs' needs 'logprobs' to be true.", "invalid_value", "top_logprobs")
        most = self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens
        return {"max_new_tokens": most, "logprobs": self.top_logprobs if self.logprobs else None}


ROUTES: dict[str, type[Body]] = {"/v1/chat/completions": ChatBody, "/v1/completions": CompletionBody}
