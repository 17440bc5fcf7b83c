"""The bodies of OpenAI's `/v1/completions` and `/v1/chat/completions`, and of `/tokenize`."""

from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field

from infopt.runtime.decoding.options import MAX_LOGPROBS, GenerationOptions
from infopt.runtime.inputs import MAX_SAMPLES, Prompt
from infopt.serve.api.protocol import ApiError, Body, CompletionParams, Items, Json, Part

SEARCH_FIELDS = ("strategy", "answer", "weighted", "checkpoint", "keep")
_SEARCH_DEFAULTS = {*SEARCH_FIELDS, "n", "num_beams", "num_beam_groups", "diversity_penalty"}
_UNTIL_FULL = 2**31
_CONSTRAINTS = {"schema", "regex", "grammar"}
_SWITCHES = {"tools": "tool_choice", "functions": "function_call"}
"""Where the first field is not supported, it is ignored while the second is "none"."""

_Stop = Annotated[str, Field(max_length=256)]
_TokenId = Annotated[int, Field(ge=0)]
_BadWord = Annotated[Items[_TokenId], Field(min_length=1, max_length=32)]
_LogitBias = Annotated[dict[str, Any], Field(max_length=2**15), BeforeValidator(lambda given: given or {})]


class _Text(Part, frozen=True):
    type: Literal["text"]
    text: str


class _Function(Part, frozen=True):
    name: str
    arguments: str | Json = "{}"


class _Call(Part, frozen=True):
    id: str = ""
    type: Literal["function"] = "function"
    function: _Function


class _Message(Part, frozen=True):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Items[_Text] | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: Items[_Call] | None = None
    tool_call_id: str | None = None

    def plain(self) -> Json:
        if self.content is None and self.role != "assistant":
            raise ApiError(400, "Only the assistant's message may have no 'content'.", "invalid_value", "messages")
        text = "\n".join(part.text for part in self.content) if isinstance(self.content, list) else self.content
        own = {"assistant": {"tool_calls", "reasoning_content", "reasoning"}, "tool": {"tool_call_id"}}
        message = {"role": "system" if self.role == "developer" else self.role, "content": text or ""}
        return message | self.model_dump(include=own.get(self.role, set()), exclude_none=True)


class _StreamOptions(Part, frozen=True):
    include_usage: bool | None = None


class _NamedSchema(Part, frozen=True):
    json_schema: Json = Field(alias="schema")


class _ResponseFormat(Part, frozen=True):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _NamedSchema | None = None
    bare_schema: Json | None = Field(None, alias="schema")
    """llama.cpp's clients give it here."""

    def answer_schema(self) -> Json | None:
        given = self.json_schema.json_schema if self.json_schema else self.bare_schema
        if given is None and self.type == "json_schema":
            raise ApiError(400, "'response_format' needs 'json_schema.schema'.", "invalid_value", "response_format")
        return {"type": "object"} if given is None and self.type == "json_object" else given


class SamplingBody(Body):
    """An option that is left out or null comes from the model's generation config."""

    default_tokens: ClassVar[int]
    ignored = Body.ignored | {"parallel_tool_calls"}
    no_op_values: ClassVar[dict[str, list[Any]]] = {
        "best_of": [1],
        "chat_template_kwargs": [{}],
        "echo": [False],
        "function_call": ["none", "auto"],
        "functions": [[]],
        "modalities": [["text"]],
        "skip_special_tokens": [True],
        "stop_token_ids": [[]],
        "store": [False],
        "suffix": [""],
        "tool_choice": ["none", "auto"],
        "tools": [[]],
        "use_beam_search": [False],
    }

    n: int = Field(1, ge=1, le=MAX_SAMPLES)
    max_tokens: int | None = Field(None, ge=-1)
    stop: _Stop | Annotated[Items[_Stop], Field(max_length=16)] | None = None
    seed: int | None = None
    temperature: float | None = Field(None, ge=0)
    top_p: float | None = Field(None, ge=0, le=1)
    presence_penalty: float | None = Field(None, ge=-2, le=2)
    frequency_penalty: float | None = Field(None, ge=-2, le=2)
    logit_bias: _LogitBias | None = None
    response_format: _ResponseFormat | None = None
    stream_options: _StreamOptions = _StreamOptions()
    # OpenAI has none of the rest.
    top_k: int | None = Field(None, ge=-1)
    min_p: float | None = Field(None, ge=0, le=1)
    top_n_sigma: float | None = Field(None, ge=0)
    repetition_penalty: float | None = Field(None, ge=0.01, le=100)
    min_new_tokens: int | None = Field(None, ge=0)
    no_repeat_ngram_size: int | None = Field(None, ge=0, le=256)
    suppress_tokens: Annotated[Items[_TokenId], Field(max_length=2**15)] | None = None
    bad_words_ids: Annotated[Items[_BadWord], Field(max_length=1024)] | None = None
    ignore_eos: bool | None = None
    speculate: bool | None = None
    json_schema: Json | None = Field(None, alias="schema")
    regex: str | None = None
    grammar: str | None = None
    num_beams: int | None = None
    length_penalty: float | None = None
    early_stopping: bool | Literal["never"] | None = None
    num_beam_groups: int | None = None
    diversity_penalty: float | None = None
    strategy: str | None = Field(None, max_length=100)
    answer: str | None = None
    weighted: bool | None = None
    checkpoint: int | None = None
    keep: float | None = None

    @classmethod
    def does_nothing(cls, name: str, fields: Json) -> bool:
        return super().does_nothing(name, fields) or (name in _SWITCHES and fields.get(_SWITCHES[name]) == "none")

    def params(self, defaults: Json) -> CompletionParams:
        known = GenerationOptions.model_fields
        options = {
            field.alias or name: getattr(self, name, None) for name, field in known.items()
        } | self._own_options()
        if self.response_format and (schema := self.response_format.answer_schema()) is not None:
            if self.json_schema is not None:
                raise ApiError(400, "Give only one of 'response_format' and 'schema'.", "invalid_value", "schema")
            options["schema"] = schema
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
        if given.keys() & _CONSTRAINTS:
            defaults = {name: value for name, value in defaults.items() if name not in _CONSTRAINTS}
        options = {"max_new_tokens": self.default_tokens} | self._with_search(defaults) | given
        params = CompletionParams(self._prompts(), 1 if "strategy" in options else self.n, options, self.stream)
        if params.choices > MAX_SAMPLES:
            raise ApiError(400, f"A request may ask for {MAX_SAMPLES} choices, not {params.choices}.", param="prompt")
        return params

    def _with_search(self, defaults: Json) -> Json:
        """With a strategy, `n` is its number of attempts, and there is one choice."""
        own = self.model_dump(include={*SEARCH_FIELDS}, exclude_none=True)
        # A row's own way of searching replaces that of a bulk job's flags.
        if self.strategy not in (None, defaults.get("strategy")) or (self.num_beams and not self.strategy):
            defaults = {name: value for name, value in defaults.items() if name not in _SEARCH_DEFAULTS}
        if "strategy" in defaults | own:
            return defaults | own | self.model_dump(include={"n"}, exclude_unset=True)
        if own:
            raise ApiError(400, f"'{min(own)}' needs a 'strategy', such as \"vote\".", "invalid_value", min(own))
        return defaults

    def _prompts(self) -> list[Prompt]:
        raise NotImplementedError

    def _own_options(self) -> Json:
        return {"max_new_tokens": self.max_tokens}


class CompletionBody(SamplingBody):
    default_tokens = 16

    prompt: str | Items[int] | Items[str] | Items[Items[int]]
    logprobs: int | None = Field(None, ge=0, le=MAX_LOGPROBS)
    echo: bool = False

    def params(self, defaults: Json) -> CompletionParams:
        return replace(super().params(defaults), echoes=self.echo)

    def _own_options(self) -> Json:
        return super()._own_options() | ({"prompt_logprobs": True} if self.echo and self.logprobs is not None else {})

    def _prompts(self) -> list[Prompt]:
        prompt: Any = self.prompt
        return prompt if isinstance(prompt, list) and prompt and not isinstance(prompt[0], int) else [prompt]


class ChatBody(SamplingBody):
    default_tokens = _UNTIL_FULL

    messages: Items[_Message] = Field(min_length=1)
    max_completion_tokens: int | None = Field(None, ge=-1)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_LOGPROBS)
    tools: Items[Json] | None = None
    tool_choice: Literal["none", "auto", "required"] | Json | None = None
    parallel_tool_calls: bool | None = None
    reasoning_effort: str | None = Field(None, pattern="^[a-z]{1,16}$")
    # OpenAI has none of the rest.
    reasoning_budget: int | None = Field(None, ge=0)
    chat_template_kwargs: Json = Field({})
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
        effort: Json = {"reasoning_effort": self.reasoning_effort} if self.reasoning_effort else {}
        effort = {"enable_thinking": False} if self.reasoning_effort == "none" else effort
        return {
            "max_new_tokens": most,
            "logprobs": self.top_logprobs if self.logprobs else None,
            "chat_template_kwargs": effort | self.chat_template_kwargs or None,
        }


class _TextToTokenize(Body):
    prompt: str
    add_special_tokens: bool = True

    def params(self, defaults: Json) -> CompletionParams:
        return CompletionParams([self.prompt], 1, {"add_special_tokens": self.add_special_tokens})


def tokenize_body(fields: Any) -> Body:
    """A chat's body, or a text as vLLM (`prompt`) or llama.cpp (`content`) takes it."""
    if not isinstance(fields, dict) or "messages" in fields:
        return ChatBody.parse(fields)
    names, defaults = (
        {"content": "prompt", "add_special": "add_special_tokens"},
        {"add_special_tokens": "prompt" in fields},
    )
    return _TextToTokenize.parse(defaults | {names.get(name, name): value for name, value in fields.items()})
