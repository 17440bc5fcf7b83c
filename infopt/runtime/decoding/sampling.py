"""Chooses the next token. Options have the names, meanings and order of application that transformers gives them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Self

import numpy as np
from pydantic import Field

from infopt.errors import UsageError
from infopt.runtime.decoding.bans import Bans
from infopt.runtime.decoding.text import Tokenizer
from infopt.runtime.executor import MAX_TOP_K, Floats, Integers
from infopt.support.options import Many, Options

MAX_LOGPROBS = 20
_RUN, _NUMBERS_PER_DRAW = 256, 2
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
    seed: int | None = Field(None, ge=0)
    stop: Many[Annotated[str, Field(min_length=1)]] = ()
    """End just before the first of these strings."""
    eos_token_id: Many[int] = ()
    ignore_eos: bool = False
    continue_final_message: bool = False
    """Go on with a chat's last message, rather than answer it."""
    logprobs: int | None = Field(None, ge=0, le=MAX_LOGPROBS)
    """Report each token's log probability, and those of this many of the likeliest."""
    speculate: bool = True
    """Verify drafted tokens with each step. That changes the speed, not the tokens."""

    @classmethod
    def subject(cls) -> str:
        return "generation"

    @property
    def ending_tokens(self) -> tuple[int, ...]:
        return () if self.ignore_eos else self.eos_token_id


def default_options(generation: Mapping[str, Any], tokenizer: Tokenizer | None) -> dict[str, Any]:
    """An artifact's `generation`, with a chat model's EOS as its tokenizer has it, which often ends the turns."""
    eos = tokenizer.special_id("eos_token") if tokenizer and tokenizer.has_chat_template else None
    configured = generation.get("eos_token_id", [])
    ids = configured if isinstance(configured, list) else [configured]
    return dict(generation) if eos is None or eos in ids else {**generation, "eos_token_id": [*ids, eos]}


@dataclass(frozen=True)
class Logprob:
    """By the model's own distribution, before any sampling option changes it."""

    token_id: int
    logprob: float
    top: dict[int, float]
    """The likeliest tokens, in falling order."""

    @classmethod
    def of(cls, token: int, logits: Floats, count: int) -> Self:
        shifted = logits - logits.max()
        shifted -= np.log(np.exp(shifted).sum())
        top = _greatest(logits, count).tolist() if count else []
        return cls(token, float(shifted[token]), {each: float(shifted[each]) for each in top})


def _greatest(logits: Floats, count: int) -> Integers:
    """In falling order, and of equal ones the first, as a step's `top_k` has them."""
    if count == 1:
        return logits.argmax(0, keepdims=True)
    rank = -min(count, len(logits))
    near = np.flatnonzero(logits >= np.partition(logits, rank)[rank])
    return near[np.argsort(-logits[near], kind="stable")[:count]]


class Sampler:
    def __init__(self, options: GenerationOptions, sample: int = 0, prompt_length: int = 0) -> None:
        """Each `sample` of a seed draws from a stream of its own."""
        self._options, self._sample, self._bans = options, sample, Bans(options, prompt_length)
        self._random: np.random.Generator | None = None

    @property
    def top_k(self) -> int:
        """How many of the greatest logits are enough to choose from, or 0 if it takes them all."""
        options = self._options
        if options.repetition_penalty != 1 or self._bans:
            return 0
        if options.temperature == 0:
            return 1
        return options.top_k if options.top_k <= MAX_TOP_K and not options.top_n_sigma else 0

    def choose(self, logits: Floats, token_ids: Integers | None, history: Sequence[int]) -> int:
        """`logits` cover the vocabulary, or else are the greatest ones and belong to `token_ids`."""
        if top_k := self.top_k:  # Others in the step may have asked for more, which must not change how ties fall.
            if token_ids is None:
                logits = logits[token_ids := _greatest(logits, top_k)]
            logits = logits[:top_k]
        if top_k == 1:
            best = 0
        elif self._options.temperature == 0:
            best = int(self._penalized(logits, history).argmax())
        else:
            kept, probabilities = self.distribution(logits, history)
            best = int(kept[self._draw(probabilities)])
        return best if token_ids is None else int(token_ids[best])

    def rewind(self, choices: int) -> None:
        """Go back to where it was after so many."""
        self._random = None
        if self._options.temperature and self.top_k != 1:
            for _ in range(_NUMBERS_PER_DRAW * choices):
                self._uniform()

    def distribution(self, logits: Floats, history: Sequence[int]) -> tuple[Integers, Floats]:
        """The indexes into `logits` that may be drawn, and their probabilities."""
        options, logits = self._options, self._penalized(logits, history)
        # The least temperature keeps float32 finite, and is as good as greedy.
        weights = np.exp((logits - logits.max()) / max(options.temperature, 1e-20))
        floor = -np.inf
        if options.top_n_sigma:
            floor = logits.max() - options.top_n_sigma * logits[logits > -np.inf].std()
        if 0 < options.top_k < len(logits):
            floor = max(floor, np.partition(logits, -options.top_k)[-options.top_k])
        kept = np.arange(len(logits))
        if floor > -np.inf:
            kept = np.flatnonzero(logits >= floor)
            weights = weights[kept]
        if options.top_k or options.top_p < 1:
            # Tokens this unlikely add up to less than top_p leaves out, so they need no sorting.
            total = weights.sum()
            order = np.flatnonzero(weights >= (1 - options.top_p) * total / len(weights))
            order = order[np.argsort(-weights[order], kind="stable")]
            order = order[weights[order].cumsum(dtype=float) - weights[order] < options.top_p * float(total)]
            kept, weights = kept[order], weights[order]
        if options.min_p:
            likely = np.flatnonzero(weights >= options.min_p)
            kept, weights = kept[likely], weights[likely]
        return kept, weights / weights.sum()

    def _draw(self, probabilities: Floats) -> int:
        """A run of tokens and then one within it, since a running sum over a whole vocabulary is slow."""
        run = self._pick(np.add.reduceat(probabilities, np.arange(0, len(probabilities), _RUN))) * _RUN
        return run + self._pick(probabilities[run : run + _RUN])

    def _pick(self, weights: Floats) -> int:
        cumulative = weights.cumsum(dtype=float)
        return int(cumulative.searchsorted(self._uniform() * cumulative[-1], "right"))

    def _uniform(self) -> float:
        if self._random is None:  # Greedy decoding never gets here, and so starts without importing numpy.random.
            seed = np.random.SeedSequence(self._options.seed, spawn_key=[self._sample] if self._sample else [])
            self._random = np.random.default_rng(seed)
        return self._random.random()

    def _penalized(self, logits: Floats, history: Sequence[int]) -> Floats:
        penalty = self._options.repetition_penalty
        if penalty != 1:
            seen, logits = np.asarray(history), logits.copy()
            seen = seen[seen < len(logits)]
            logits[seen] = np.where(logits[seen] < 0, logits[seen] * penalty, logits[seen] / penalty)
        if self._bans:
            banned, logits = self._bans.after(history), logits.copy()
            logits[banned[banned < len(logits)]] = -np.inf
            if logits.max() == -np.inf:
                raise UsageError("No token is left to choose. Relax no_repeat_ngram_size, or ban fewer tokens.")
        return logits
