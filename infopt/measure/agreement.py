"""How closely a compiled encoder agrees with its source, and how quickly it runs."""

import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from infopt.errors import UsageError
from infopt.ir.signature import Task
from infopt.runtime.encoding.encoder import Encoder
from infopt.runtime.encoding.executor import Text
from infopt.runtime.executor import Floats

MEASURES = {"embed": "cosine", "rerank": "rank correlation"}
_TIMED_TEXTS = 32


@dataclass(frozen=True)
class Agreement:
    """The cosine between each text's embeddings, or Spearman's correlation between each query's rankings. 1 is best."""

    measure: str
    texts: int
    mean: float
    least: float
    reference: str = ""
    """The model that was compared with, and whether it has the weights that were compiled."""


def agreement(task: Task, found: Sequence[Floats], expected: Sequence[Floats]) -> Agreement:
    """Each has an array for each group of texts. A cross-encoder's groups each share a query."""
    each_group = _cosines if task == "embed" else _rank_correlations
    values = np.concatenate([each_group(*pair) for pair in zip(found, expected, strict=True)])
    return Agreement(MEASURES[task], sum(map(len, found)), float(values.mean()), float(values.min()))


def _cosines(found: Floats, expected: Floats) -> Floats:
    ours, theirs = found.astype(float), expected.astype(float)
    return (ours * theirs).sum(1) / np.maximum(np.linalg.norm(ours, axis=1) * np.linalg.norm(theirs, axis=1), 1e-30)


def _rank_correlations(found: Floats, expected: Floats) -> Floats:
    """For each label. Ties keep the order of the documents."""
    ours, theirs = (x.argsort(0, kind="stable").argsort(0).T - (len(x) - 1) / 2 for x in (found, expected))
    return _cosines(ours, theirs)


def texts_per_second(encoders: Sequence[Encoder], texts: Sequence[Text], rounds: int) -> list[float]:
    """The median for each. They take turns, so that a noisy machine treats them alike."""
    rates: list[list[float]] = [[] for _ in encoders]
    for _ in range(1 + rounds):
        for own, encoder in zip(rates, encoders, strict=True):
            start = time.perf_counter()
            encoder.run(texts)
            own.append(len(texts) / (time.perf_counter() - start))
    return [statistics.median(own[1:]) for own in rates]


@dataclass(frozen=True)
class EncoderSpeed:
    text_tokens: int
    texts_per_second: float
    tokens_per_second: float


def encoder_speed(encoder: Encoder, tokens: int, rounds: int) -> EncoderSpeed:
    if min(tokens, rounds) < 1:
        raise UsageError("The tokens and the rounds must each be 1 or more.")
    (rate,) = texts_per_second([encoder], encoder.inputs.texts([[0] * tokens] * _TIMED_TEXTS), rounds)
    return EncoderSpeed(tokens, rate, rate * tokens)
