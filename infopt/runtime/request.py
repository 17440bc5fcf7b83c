"""One prompt on its way to a result: what has been generated, and whether to stop."""

import time
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal

from infopt.runtime.executor import Floats, Result
from infopt.runtime.sampling import GenerationOptions, Logprob, Sampler
from infopt.runtime.text import TextStream, Tokenizer

FinishReason = Literal["stop", "length"]


@dataclass
class Drafting:
    """What speculation did. A token that several drafters guessed counts for each."""

    proposed: dict[str, int] = field(default_factory=dict)
    accepted: dict[str, int] = field(default_factory=dict)
    extra_tokens: int = 0
    """Those beyond one for each step."""
    plain_seconds: float = 0.0
    """An estimate, from the step costs measured so far, of what the same tokens would have taken one at a time."""

    def count(self, proposed: list[str], accepted: list[str], extra_tokens: int, plain_seconds: float) -> None:
        for totals, names in ((self.proposed, proposed), (self.accepted, accepted)):
            for name in names:
                totals[name] = totals.get(name, 0) + 1
        self.extra_tokens += extra_tokens
        self.plain_seconds += plain_seconds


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
    decode_tokens: int
    """The tokens that those steps gave, an EOS included."""
    drafting: Drafting


@dataclass(frozen=True)
class Generation:
    text: str
    """Empty if the model has no tokenizer."""
    token_ids: list[int]
    """The new tokens, without the EOS that ended them."""
    finish_reason: FinishReason
    stats: Stats
    logprobs: list[Logprob] | None = None
    """One for each of `token_ids`, if they were asked for."""


class Request:
    hidden: Floats
    """The hidden state from which the last token was chosen, once there is one."""

    def __init__(
        self, prompt: list[int], options: GenerationOptions, tokenizer: Tokenizer | None, context: int, sample: int = 0
    ) -> None:
        self.tokens = list(prompt)
        """The prompt and then the output."""
        self.pieces: list[str] = []
        self.logprobs: list[Logprob] = []
        self.error: Exception | None = None
        self.has_left = False
        """It is done and the scheduler is done with it, so any thread may read its result."""
        self.drafting = Drafting()
        self._options, self._sampler = options, Sampler(options, sample, len(prompt))
        self.prompt_length = len(prompt)
        self._limit = min(len(prompt) + options.max_new_tokens, context)
        self._eos = set(options.ending_tokens)
        self._text = TextStream(tokenizer, options.stop) if tokenizer else None
        self.cached = self._choices = 0
        self._started = self._first_choice = self._last_choice = 0.0
        self.finish_reason: FinishReason | None = "length" if len(prompt) >= self._limit else None

    @property
    def is_done(self) -> bool:
        return self.finish_reason is not None or self.error is not None

    @property
    def top_k(self) -> int:
        """How many of the greatest logits a step must give it, or 0 for all."""
        return self._sampler.top_k if self._options.logprobs is None else 0

    @property
    def room(self) -> int:
        """The most tokens that it may yet take."""
        return self._limit - len(self.tokens)

    @property
    def horizon(self) -> int:
        """A guess at how many more it will take: the longer an answer has run, the longer it tends to go on."""
        return min(self.room, 32 + self._choices)

    @property
    def wants_drafts(self) -> bool:
        return self._options.speculate and self._choices > 0

    def start(self, cached: int) -> None:
        if not self._started:  # One that had to give up its slot starts again.
            self.cached, self._started = cached, time.perf_counter()

    def advance(self, result: Result, row: int) -> int:
        """Choose the next token from the last one's row of a step's result."""
        token_ids = None if result.token_ids is None else result.token_ids[row]
        token = self._sampler.choose(result.logits[row], token_ids, self.tokens)
        self.hidden = result.hidden[row]
        if token not in self._eos:
            self.tokens.append(token)
            if self._options.logprobs is not None:
                self.logprobs.append(Logprob.of(token, result.logits[row], self._options.logprobs))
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
        return token

    def result(self) -> Generation:
        if self.error:
            raise self.error
        assert self.finish_reason is not None
        prefill, decode = self._first_choice - self._started, self._last_choice - self._first_choice
        tokens = max(self._choices - 1, 0)
        steps = tokens - self.drafting.extra_tokens
        stats = Stats(self.prompt_length, self.cached, prefill, decode, steps, tokens, self.drafting)
        logprobs = None if self._options.logprobs is None else self.logprobs
        return Generation("".join(self.pieces), self.tokens[self.prompt_length :], self.finish_reason, stats, logprobs)


def top_k_for(requests: Iterable[Request]) -> int:
    """What a step needs to serve them all."""
    needs = [request.top_k for request in requests]
    return max(needs, default=0) if all(needs) else 0
