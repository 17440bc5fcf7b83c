"""One prompt on its way to a result: what has been generated, and whether to stop."""

import time
from dataclasses import dataclass
from typing import Literal

from infopt.runtime.executor import Floats, Integers
from infopt.runtime.sampling import GenerationOptions, Sampler
from infopt.runtime.text import TextStream, Tokenizer

FinishReason = Literal["stop", "length"]


@dataclass(frozen=True)
class Stats:
    prompt_tokens: int
    cached_tokens: int
    """Prompt tokens that were in the cache already."""
    prefill_seconds: float
    """Until the first token."""
    decode_seconds: float
    """After the first token."""
    steps: int
    """Decode steps, which are those after the first token."""


@dataclass(frozen=True)
class Generation:
    text: str
    """Empty if the model has no tokenizer."""
    token_ids: list[int]
    """The new tokens, without the EOS that ended them."""
    finish_reason: FinishReason
    stats: Stats


class Request:
    def __init__(
        self, prompt: list[int], options: GenerationOptions, tokenizer: Tokenizer | None, context: int
    ) -> None:
        self.tokens = list(prompt)
        """The prompt and then the output."""
        self.pieces: list[str] = []
        self.sampler = Sampler(options)
        self._prompt_length = len(prompt)
        self._limit = min(len(prompt) + options.max_new_tokens, context)
        self._eos = set() if options.ignore_eos else set(options.eos_token_id)
        self._text = TextStream(tokenizer, options.stop) if tokenizer else None
        self._cached = self._choices = 0
        self._started = self._first_choice = self._last_choice = 0.0
        self.finish_reason: FinishReason | None = "length" if len(prompt) >= self._limit else None

    def start(self, cached: int) -> None:
        self._cached, self._started = cached, time.perf_counter()

    def advance(self, logits: Floats, token_ids: Integers | None) -> None:
        """Choose the next token from the last one's logits."""
        token = self.sampler.choose(logits, token_ids, self.tokens)
        if token not in self._eos:
            self.tokens.append(token)
            if self._text:
                self.pieces.append(self._text.push(token))
        if token in self._eos or (self._text and self._text.stopped):
            self.finish_reason = "stop"
        elif len(self.tokens) >= self._limit:
            self.finish_reason = "length"
        if self.finish_reason and self._text:
            self.pieces.append(self._text.finish())
        self._last_choice, self._choices = time.perf_counter(), self._choices + 1
        if self._choices == 1:
            self._first_choice = self._last_choice

    def result(self) -> Generation:
        assert self.finish_reason is not None
        prefill, decode = self._first_choice - self._started, self._last_choice - self._first_choice
        stats = Stats(self._prompt_length, self._cached, prefill, decode, max(self._choices - 1, 0))
        return Generation("".join(self.pieces), self.tokens[self._prompt_length :], self.finish_reason, stats)
