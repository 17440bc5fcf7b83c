"""One prompt on its way to a result: what has been generated, and whether to stop."""

import time
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from typing import Literal

from infopt.errors import UsageError
from infopt.runtime.decoding.sampling import GenerationOptions, Logprob, Sampler
from infopt.runtime.decoding.text import TextStream, Tokenizer
from infopt.runtime.executor import Floats, Result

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
        self,
        prompt: list[int],
        options: GenerationOptions,
        tokenizer: Tokenizer | None,
        context: int,
        sample: int = 0,
        is_reply: bool = False,
    ) -> None:
        """The text of a reply stands alone. Any other goes on from the prompt's."""
        self.group: Hashable = object()
        """The requests of one group share one caller's part of the slots. It must be set before they are submitted."""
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
        self._tokenizer, self._is_reply = tokenizer, is_reply
        self._text = self._new_text()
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

    def message_ends(self) -> list[int]:
        """The lengths of the prompt's prefixes that end in an EOS, as a chat's messages do."""
        ending = set(self._options.eos_token_id)
        return [length for length, token in enumerate(self.tokens[: self.prompt_length], 1) if token in ending]

    def start(self, cached: int) -> None:
        if not self._started:  # One that had to give up its slot starts again.
            self.cached, self._started = cached, time.perf_counter()

    def advance(self, result: Result, row: int) -> int:
        """Choose the next token from the last one's row of a step's result."""
        token_ids = None if result.token_ids is None else result.token_ids[row]
        token = self._sampler.choose(result.logits[row], token_ids, self.tokens)
        self.hidden = result.hidden[row]
        if token not in self._eos:
            if self._options.logprobs is not None:
                self.logprobs.append(Logprob.of(token, result.logits[row], self._options.logprobs))
            self.tokens.append(token)  # From here on, `recover` keeps the token.
            if self._text:
                self.pieces.append(self._text.push(token))
        self._last_choice, self._choices = time.perf_counter(), self._choices + 1
        if self._choices == 1:
            self._first_choice = self._last_choice
        self._finish_if_due(is_eos=token in self._eos)
        return token

    def recover(self) -> None:
        """Make all else agree with `tokens` again, in case an interrupt cut off `advance`."""
        if self._started and not self.is_done:
            output, text = self.tokens[self.prompt_length :], self._new_text()
            self._sampler.rewind(len(output))
            del self.logprobs[len(output) :]
            self.pieces, self._text = [text.push(token) for token in output] if text else [], text
            self._choices, self._last_choice = len(output), time.perf_counter()
            self._first_choice = self._first_choice or self._last_choice
            self._finish_if_due(is_eos=False)

    def _new_text(self) -> TextStream | None:
        before = () if self._is_reply else self.tokens[: self.prompt_length]
        return TextStream(self._tokenizer, self._options.stop, before) if self._tokenizer else None

    def _finish_if_due(self, is_eos: bool) -> None:
        is_stopped = is_eos or (self._text and self._text.stopped)
        if is_stopped or len(self.tokens) >= self._limit:
            if self._text:
                self.pieces.append(self._text.finish())
            self.finish_reason = "stop" if is_stopped else "length"

    def result(self) -> Generation:
        if self.error:
            raise self.error
        if self.finish_reason is None:
            raise UsageError("This request has not finished: it needs more steps, or it was cancelled.")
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
