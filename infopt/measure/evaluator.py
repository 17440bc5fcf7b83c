"""Builds a program, and measures its KL divergence on held-out text and its speed."""

import itertools
import math
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from infopt.calibration.context import Context
from infopt.calibration.stream import Sequences, Stream, batched
from infopt.ir import Program
from infopt.runtime.executor import Span
from infopt.runtime.model import Model
from infopt.runtime.state.static import SourceSequence, source_of
from infopt.support.progress import Progress

_REFERENCE_TOKENS = 2048
"""Memory holds this many rows of logits in float32, and the rest in float16."""
_CONTEXT, _TURN_STEPS = 64, 4
_TIMING_SECONDS, _LEAST_TURNS, _MOST_TURNS = 4, 8, 100
_DRAFTED_STEP, _DRAFTED_YIELD = 3, 1.4
"""A step with two drafts gives about this many tokens, with no trained drafter."""
_PROMPTS, _ANSWER_TOKENS = 12, 96


@dataclass(frozen=True)
class Measurement:
    model: Model
    size: int
    """Bytes of weights."""
    kl: float
    kl_error: float
    """The standard error, over sequences."""
    speed: float = 1.0
    """Of plain decoding, relative to the first program that was measured."""
    drafted_speed: float = 1.0
    """The same with speculation, estimated from what a step of a few tokens costs."""


class ReferenceLogits:
    """A program's log-probabilities, computed in float32, for the last three quarters of each sequence."""

    def __init__(self, program: Program, sequences: Sequences, progress: Progress) -> None:
        self._sequences = sequences
        self._expected: list[Tensor] = []
        for some in progress.track(batched(sequences, _REFERENCE_TOKENS), "Scoring the source"):
            for batch, logits in zip(batched(some), Stream(program, some).logits(), strict=True):
                own = logits.split([len(sequence) for sequence in batch])
                self._expected += [rows[len(rows) // 4 :].log_softmax(-1).half().cpu() for rows in own]

    def divergence(self, model: Model) -> tuple[float, float]:
        """The mean KL divergence of `model` from these, and its standard error over sequences."""
        sums, counts = [], [len(expected) for expected in self._expected]
        for sequence, stored in zip(self._sequences, self._expected, strict=True):
            expected, found = stored.float().log_softmax(-1), torch.from_numpy(model.logits(sequence, len(stored)))
            sums.append(float((expected.exp() * (expected - found.log_softmax(-1))).nansum()))
        mean = sum(sums) / sum(counts)
        spread = sum((total - mean * count) ** 2 for total, count in zip(sums, counts, strict=True))
        return max(mean, 0), math.sqrt(spread * len(sums) / max(len(sums) - 1, 1)) / sum(counts)


class Evaluator:
    """`machine` names the backend, the device and the threads."""

    def __init__(self, context: Context, held_out: Sequences, machine: str) -> None:
        self.held_out, self.machine = held_out, machine
        self._context, self._progress = context, context.progress
        self._source = ReferenceLogits(context.original, held_out, self._progress)

    def measure(self, program: Program, baseline: Measurement | None = None) -> Measurement:
        """Its timings alternate with those of `baseline`, since a shared machine's speed drifts."""
        with self._progress.working("Building and measuring"):
            model, size = self._context.compile(program), program.size
            kl, error = self._source.divergence(model)
            if baseline is None:
                return Measurement(model, size, kl, error)
            turns = self._turns([model, baseline.model])
        plain, drafted = (statistics.median(theirs[way] / ours[way] for ours, theirs in turns) for way in (0, 1))
        return Measurement(model, size, kl, error, baseline.speed * plain, baseline.drafted_speed * drafted)

    def divergence(self, model: Model) -> float:
        return self._source.divergence(model)[0]

    def outputs_per_second(self, models: Sequence[Model]) -> list[float]:
        """For encoder-decoders, which read a held-out source and write as many tokens as its output has."""
        seconds = [0.0] * len(models)
        for sequence, (index, model) in itertools.product(self.held_out[:_PROMPTS], enumerate(models)):
            stats = model.generate(sequence[:1], len(sequence), ignore_eos=True, speculate=False, num_beams=1).stats
            seconds[index] += stats.prefill_seconds + stats.decode_seconds
            model.reset()
        return [len(self.held_out[:_PROMPTS]) / each for each in seconds]

    def tokens_per_second(self, model: Model) -> float:
        return 1 / statistics.median(own[0] for (own,) in self._turns([model]))

    def drafting_gain(self, ours: Measurement, theirs: Measurement) -> float:
        """How much faster one answers than the other, with speculation."""
        seconds = [0.0, 0.0]
        for sequence in self._progress.track(self.held_out[:_PROMPTS], "Timing answers"):
            prompt = sequence[: len(sequence) // 2 or 1]
            for index, each in enumerate((ours, theirs)):
                stats = each.model.generate(prompt, _ANSWER_TOKENS, temperature=0, ignore_eos=True, num_beams=1).stats
                seconds[index] += stats.decode_seconds
        return seconds[1] / seconds[0] if all(seconds) else 1  # A tiny context may leave no step to time.

    def _turns(self, models: Sequence[Model]) -> list[list[tuple[float, float]]]:
        """For each turn and model, the seconds that a token takes without speculation and with it."""
        tokens = itertools.cycle(itertools.chain(*self.held_out))
        prompt = list(itertools.islice(tokens, min(_CONTEXT, models[0].max_context // 2)))
        steppers = [_stepper(model, prompt, source_of(self.held_out[0])) for model in models]
        end = time.perf_counter() + _TIMING_SECONDS
        turns: list[list[tuple[float, float]]] = []
        while len(turns) < _LEAST_TURNS or (time.perf_counter() < end and len(turns) < _MOST_TURNS):
            own = list(itertools.islice(tokens, _TURN_STEPS))
            turns.append([])
            for step in steppers:
                plain = statistics.median(step([token]) for token in own)
                drafted = step(own[: min(_DRAFTED_STEP, models[0].max_context - len(prompt))]) / _DRAFTED_YIELD
                turns[-1].append((plain, min(plain, drafted)))
        for model in models:
            model.engine.executor.keep(0, ())
            model.engine.executor.set_source(0, None)
        return turns


def _stepper(model: Model, prompt: list[int], source: SourceSequence | None) -> Callable[[list[int]], float]:
    """Times a step of some tokens after `prompt`."""
    model.reset()
    executor = model.engine.executor
    executor.set_source(0, source)
    executor.step([Span(0, prompt, prompt=len(prompt))])

    def step(tokens: list[int]) -> float:
        start = time.perf_counter()
        executor.step([Span(0, tokens, range(len(tokens)), drafts=len(tokens))], top_k=1)
        seconds = time.perf_counter() - start
        executor.truncate(0, len(prompt))
        return seconds

    return step
