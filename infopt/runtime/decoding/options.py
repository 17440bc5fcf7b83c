"""The options of a request. Those that transformers has keep its names and meanings, and the others OpenAI's."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from infopt.errors import UsageError
from infopt.runtime.decoding.text import Tokenizer
from infopt.support.options import Many, Options

MAX_LOGPROBS = 20
MAX_BEAMS = 64
BEAM_OPTIONS = ("num_beams", "length_penalty", "early_stopping", "num_beam_groups", "diversity_penalty")
MAX_GRAMMAR_CHARACTERS = 2**17
_MOST_SCALE = 1e9
"""Logits that are scaled by this, or by its inverse, stay finite in float32."""
_MOST_BANNED_TOKENS, _MOST_BAD_WORDS, _LONGEST_SEQUENCE = 2**18, 2**13, 256

_TokenId = Annotated[int, Field(ge=0, lt=2**31)]
_Word = Annotated[tuple[_TokenId, ...], Field(min_length=1, max_length=_LONGEST_SEQUENCE, fail_fast=True)]


class GenerationOptions(Options):
    """The keyword arguments of `generate`. Sampling options left out, or None, come from the generation config."""

    max_new_tokens: int = Field(128, ge=0)
    temperature: float = Field(0, ge=0, le=_MOST_SCALE)
    """0 is greedy."""
    top_k: int = Field(0, ge=0)
    """Keep this many of the likeliest tokens; 0 keeps all."""
    top_p: float = Field(1, gt=0, le=1)
    """Keep the fewest likeliest tokens whose probabilities reach this."""
    min_p: float = Field(0, ge=0, le=1)
    """Keep tokens at least this share as likely as the likeliest."""
    top_n_sigma: float = Field(0, ge=0, le=_MOST_SCALE)
    """Keep logits within this many standard deviations of the greatest (Tang et al., 2024); 0 keeps all."""
    repetition_penalty: float = Field(1, ge=1 / _MOST_SCALE, le=_MOST_SCALE)
    """Above 1, makes tokens of the prompt and the output less likely."""
    presence_penalty: float = Field(0, ge=-2, le=2)
    """Taken from the logit of each token that the output has already."""
    frequency_penalty: float = Field(0, ge=-2, le=2)
    """Taken from a token's logit for each time that the output has it."""
    logit_bias: dict[_TokenId, Annotated[float, Field(ge=-100, le=100)]] = Field({}, max_length=_MOST_BANNED_TOKENS)
    """Added to the logits of these tokens."""
    min_new_tokens: int | None = Field(None, ge=0)
    """No EOS until the output has this many tokens. It overrides `min_length`."""
    min_length: int = Field(0, ge=0)
    """No EOS until the prompt and the output together have this many tokens."""
    no_repeat_ngram_size: int = Field(0, ge=0, le=_LONGEST_SEQUENCE)
    """Never repeat a run of this many tokens from the prompt or the output; 0 allows any."""
    suppress_tokens: Many[_TokenId] = Field((), max_length=_MOST_BANNED_TOKENS)
    """Never choose these."""
    begin_suppress_tokens: Many[_TokenId] = Field((), max_length=_MOST_BANNED_TOKENS)
    """Never choose these as the first token."""
    bad_words_ids: tuple[_Word, ...] = Field((), max_length=_MOST_BAD_WORDS, fail_fast=True)
    """Never complete one of these sequences."""
    forced_bos_token_id: _TokenId | None = None
    """The token that must follow an encoder-decoder's start token, such as that of a language to translate into."""
    forced_eos_token_id: _TokenId | None = None
    """The token that must be the last of `max_new_tokens`."""
    num_beams: int = Field(1, ge=1, le=MAX_BEAMS)
    """Above 1, search with so many beams. With a temperature, their continuations are sampled."""
    length_penalty: float = Field(1, ge=-10, le=10)
    """A finished beam's log probability is divided by its length to this power, so more favours longer ones."""
    early_stopping: bool | Literal["never"] = False
    """True stops once `num_beams` have finished. False stops when no better is likely, and "never" when none can be."""
    num_beam_groups: int = Field(1, ge=1, le=MAX_BEAMS)
    """Above 1, the beams form groups that are kept apart by `diversity_penalty`."""
    diversity_penalty: float = Field(0, ge=0, le=_MOST_SCALE)
    """Taken from a token's log probability for each beam of an earlier group that has just chosen it."""
    seed: int | None = Field(None, ge=0)
    stop: Many[Annotated[str, Field(min_length=1)]] = ()
    """End just before the first of these strings."""
    eos_token_id: Many[int] = ()
    ignore_eos: bool = False
    continue_final_message: bool = False
    """Go on with a chat's last message, rather than answer it."""
    logprobs: int | None = Field(None, ge=0, le=MAX_LOGPROBS)
    """Report each token's log probability, and those of this many of the likeliest."""
    prompt_logprobs: bool = False
    """Report those of the prompt's tokens too. The whole prompt is then read, even if it is in the cache."""
    speculate: bool = True
    """Verify drafted tokens with each step. That changes the speed, not the tokens."""
    json_schema: Any = Field(None, alias="schema")
    """The answer is JSON that fits this JSON Schema or pydantic class."""
    regex: str | None = Field(None, max_length=MAX_GRAMMAR_CHARACTERS)
    """The whole answer matches this."""
    grammar: str | None = Field(None, max_length=MAX_GRAMMAR_CHARACTERS)
    """The answer follows this grammar, in Lark or GBNF."""
    tools: tuple[Any, ...] = ()
    """The functions that the model may call, in OpenAI's shape."""
    tool_choice: Any = "auto"
    """Or "none", "required", or the one tool to call, by its name or in OpenAI's shape."""
    parallel_tool_calls: bool = True
    chat_template_kwargs: dict[str, Any] = Field({})
    """Variables for the chat template, such as `enable_thinking`."""
    reasoning_budget: int | None = Field(None, ge=0)
    """After this many tokens of reasoning, it is closed, so that the model answers."""
    adapter: str | None = None
    """The name of one of the adapters that the model was loaded with."""

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        if sum(each is not None for each in (self.json_schema, self.regex, self.grammar)) > 1:
            raise ValueError("give only one of schema, regex and grammar")
        if "tools" in self.chat_template_kwargs:
            raise ValueError("give the tools as tools, not in chat_template_kwargs")
        return self

    def check_beams(self) -> None:
        """Only for a beam search, since some of these may come from the model's config and others from the call."""
        if self.num_beams % self.num_beam_groups:
            raise UsageError(f"{self.num_beams} beams cannot form {self.num_beam_groups} equal groups.")
        if (self.num_beam_groups > 1) != (self.diversity_penalty > 0):
            raise UsageError("Diverse beams need both num_beam_groups above 1 and diversity_penalty above 0.")

    @classmethod
    def subject(cls) -> str:
        return "generation"

    @property
    def forces_tokens(self) -> bool:
        return self.forced_bos_token_id is not None or self.forced_eos_token_id is not None

    @property
    def ending_tokens(self) -> tuple[int, ...]:
        return () if self.ignore_eos else self.eos_token_id


def default_options(generation: Mapping[str, Any], tokenizer: Tokenizer | None) -> dict[str, Any]:
    """An artifact's `generation`, with a chat model's EOS as its tokenizer has it, which often ends the turns."""
    eos = tokenizer.special_id("eos_token") if tokenizer and tokenizer.has_chat_template else None
    configured = generation.get("eos_token_id", [])
    ids = configured if isinstance(configured, list) else [configured]
    return dict(generation) if eos is None or eos in ids else {**generation, "eos_token_id": [*ids, eos]}
