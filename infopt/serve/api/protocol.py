"""What the routes share: reading a JSON body within limits, refusing one, and the request that it becomes."""

import gc
import itertools
import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from infopt.errors import ContextError, InfoptError, UsageError
from infopt.runtime.decoding.options import MAX_BEAMS
from infopt.runtime.inputs import Prompt
from infopt.runtime.search.strategy import DEFAULT_WIDTH

Json = dict[str, Any]

MAX_BODY_BYTES = 4 * 2**20
MAX_CONTAINERS, MAX_DEPTH = 2**16, 64
"""How many objects and lists a body may hold, and how deeply nested."""

_Item = TypeVar("_Item")
Items = Annotated[list[_Item], Field(fail_fast=True)]
"""Describing every wrong item of a long list would take seconds and gigabytes."""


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
        """As OpenAI's API has it."""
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
    echoes: bool = False
    """Whether a choice starts with its prompt."""

    @property
    def choices(self) -> int:
        """The sequences that it takes, as far as the request itself says."""
        attempts = self.options.get("n", DEFAULT_WIDTH) if "strategy" in self.options else self.samples
        return len(self.prompts) * max(attempts, min(self.options.get("num_beams", 1), MAX_BEAMS))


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


class Part(BaseModel, frozen=True, strict=True):
    """A part of a body. Fields that it does not name, such as hints for caching, are passed over."""


class Body(BaseModel):
    """A field that it does not name is refused, unless that has no effect."""

    model_config = ConfigDict(frozen=True, strict=True, allow_inf_nan=False)
    ignored: ClassVar[set[str]] = {
        *("user", "metadata", "safety_identifier", "service_tier"),
        *("prompt_cache_key", "prompt_cache_retention", "cache_prompt"),
    }
    no_op_values: ClassVar[dict[str, list[Any]]] = {}
    """Unsupported fields that clients send by default. Only the listed values, which have no effect, are accepted."""

    model: str | None = None
    stream: bool = False

    @classmethod
    def parse(cls, fields: Any) -> Self:
        if not isinstance(fields, dict):
            raise ApiError(400, "The body must be a JSON object.")
        given, known = {}, cls.field_names()
        for name, value in fields.items():
            if name in known and value is not None:
                given[name] = whole(value)
            elif not cls.does_nothing(name, fields):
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

    @classmethod
    def field_names(cls) -> set[str]:
        return {field.alias or name for name, field in cls.model_fields.items()}

    @classmethod
    def does_nothing(cls, name: str, fields: Json) -> bool:
        return fields[name] is None or name in cls.ignored or fields[name] in cls.no_op_values.get(name, ())

    def params(self, defaults: Json) -> CompletionParams:
        """`defaults` are options of `generate`."""
        raise NotImplementedError
