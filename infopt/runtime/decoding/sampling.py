"""Chooses the next token. Options apply in the order that transformers gives them."""

import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from infopt.errors import UsageError
from infopt.runtime.decoding.bans import Bans
from infopt.runtime.decoding.constraints.matcher import Constraint
from infopt.runtime.decoding.options import GenerationOptions
from infopt.runtime.executor import MAX_TOP_K, Floats, Integers

_RUN, _NUMBERS_PER_DRAW = 256, 2

LogitsProcessor = Callable[[Floats, Sequence[int]], Floats]
"""Gives new logits, from the model's and the tokens so far. It must depend on nothing else."""


@dataclass(frozen=True)
class Logprob:
    """By the model's own distribution, before any sampling option changes it."""

    token_id: int
    logprob: float
    top: dict[int, float]
    """The likeliest tokens, in falling order."""

    @classmethod
    def of(cls, token: int, logits: Floats, count: int) -> Self:
        shifted = _log_softmax(logits)
        top = _greatest(logits, count).tolist() if count else []
        return cls(token, float(shifted[token]), {each: float(shifted[each]) for each in top})


class Continuation(NamedTuple):
    token: int
    logprob: float
    """After the options' penalties and temperature."""
    noise: float
    """Ranking by the sum of the two samples without replacement. It is 0 for greedy decoding."""


@lru_cache(8)
def _every_index(count: int) -> Integers:
    return np.arange(count)


def _log_softmax(logits: Floats) -> Floats:
    shifted = logits - logits.max()
    shifted -= np.log(np.exp(shifted).sum())
    return shifted


def _greatest(logits: NDArray[np.floating], count: int) -> Integers:
    """In falling order, and of equal ones the first, as a step's `top_k` has them."""
    if count == 1:
        return logits.argmax(0, keepdims=True)
    # So many logits reach the least of the greatest maxima of runs, and it is far quicker to find.
    maxima = np.maximum.reduceat(logits, np.arange(0, len(logits), _RUN)) if len(logits) > count * _RUN else logits
    rank = -min(count, len(maxima))
    near = np.flatnonzero(logits >= np.partition(maxima, rank)[rank])
    return near[np.argsort(-logits[near], kind="stable")[:count]]


class Sampler:
    def __init__(self, options: GenerationOptions, sample: int = 0, prompt_length: int = 0) -> None:
        """Each `sample` of a seed draws from a stream of its own."""
        self._options, self._sample, self._bans = options, sample, Bans(options, prompt_length)
        self._prompt_length, self._is_counting = prompt_length, options.presence_penalty or options.frequency_penalty
        self._biased = np.fromiter(options.logit_bias, np.int64), np.fromiter(options.logit_bias.values(), np.float32)
        self._random: np.random.Generator | None = None
        self.processor: LogitsProcessor | None = None
        """It comes after the options' penalties and bans."""

    @property
    def top_k(self) -> int:
        """How many of the greatest logits are enough to choose from, or 0 if it takes them all."""
        options = self._options
        if options.repetition_penalty != 1 or self._bans or self._is_counting or options.logit_bias or self.processor:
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

    def choose_allowed(self, logits: Floats, history: Sequence[int], constraint: Constraint) -> int:
        """As if the tokens that `constraint` rules out had no probability."""
        # The likeliest token is nearly always allowed, and asking about one is far quicker than a mask.
        if self.top_k == 1 and constraint.allows(best := int(logits.argmax())):
            return best
        allowed = constraint.mask()
        if not allowed.any():
            raise UsageError("No token of this model can continue the grammar, and no EOS can end it.")
        return self.choose(np.where(allowed, logits, np.float32(-np.inf)), None, history)

    def continuations(
        self, logits: Floats, history: Sequence[int], allowed: NDArray[np.bool_] | None, count: int
    ) -> list[Continuation]:
        """The best so many for a beam. As in transformers, the options apply to the log probabilities."""
        logprobs = _log_softmax(logits)
        logprobs = logprobs if allowed is None else np.where(allowed, logprobs, np.float32(-np.inf))
        if (scores := self._adjusted(logprobs, history)).max() == -np.inf:
            return []  # The other beams go on.
        if temperature := self._options.temperature:
            tokens, _ = self.distribution(logprobs, history)
            # Forks share a sampler, so each draws from a stream that its own tokens choose.
            key = zlib.crc32(np.asarray(history[self._prompt_length :], np.int64).tobytes())
            noise = np.random.default_rng(np.random.SeedSequence(self._options.seed, spawn_key=[key])).gumbel(
                size=len(tokens)
            )
            own = scores[tokens] / np.float64(temperature)
            found = [
                Continuation(int(tokens[x]), float(own[x]), float(noise[x])) for x in _greatest(own + noise, count)
            ]
        else:
            found = [Continuation(token, float(scores[token]), 0.0) for token in _greatest(scores, count).tolist()]
        return [each for each in found if each.logprob > -np.inf]

    def rewind(self, choices: int) -> None:
        """Go back to where it was after so many."""
        self._random = None
        self.skip(choices)

    def skip(self, choices: int = 1) -> None:
        """For tokens that are not its choice. Each token uses as many random numbers, so that `rewind` can count."""
        if self._options.temperature and self.top_k != 1:
            for _ in range(_NUMBERS_PER_DRAW * choices):
                self._uniform()

    def distribution(self, logits: Floats, history: Sequence[int]) -> tuple[Integers, Floats]:
        """The indexes into `logits` that may be drawn, and their probabilities."""
        options, logits = self._options, self._penalized(logits, history)
        # The least temperature keeps float32 finite, and is as good as greedy.
        weights = logits - logits.max()  # The rest is done in place, since new memory costs more than the arithmetic.
        np.exp(np.divide(weights, max(options.temperature, 1e-20), out=weights), out=weights)
        floor = -np.inf
        if options.top_n_sigma:
            floor = logits.max() - options.top_n_sigma * logits[logits > -np.inf].std()
        if 0 < options.top_k < len(logits):
            floor = max(floor, np.partition(logits, -options.top_k)[-options.top_k])
        kept = _every_index(len(logits))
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
        return kept, np.divide(weights, weights.sum(), out=weights)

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
        logits = self._adjusted(logits, history)
        if self._bans and logits.max() == -np.inf:
            raise UsageError("No token is left to choose. Relax no_repeat_ngram_size, or ban fewer tokens.")
        return logits

    def _adjusted(self, logits: Floats, history: Sequence[int]) -> Floats:
        penalty = self._options.repetition_penalty
        if penalty != 1:
            seen, logits = np.asarray(history), logits.copy()
            seen = seen[seen < len(logits)]
            logits[seen] = np.where(logits[seen] < 0, logits[seen] * penalty, logits[seen] / penalty)
        if self._options.logit_bias:
            (ids, biases), logits = self._biased, logits.copy()
            logits[ids] += biases
        if self._is_counting:
            ids, counts = np.unique(np.asarray(history[self._prompt_length :], np.int64), return_counts=True)
            logits = logits.copy()
            logits[ids] -= self._options.presence_penalty + self._options.frequency_penalty * counts
        if self._bans:
            banned, logits = self._bans.after(history), logits.copy()
            logits[banned[banned < len(logits)]] = -np.inf
            if (forced := self._bans.forced(history)) is not None:
                logits[:], logits[forced] = -np.inf, 0
        return self.processor(logits, history) if self.processor else logits
