"""Accuracy against time, for greedy decoding and for searches of several widths."""

import math
import re
import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

from infopt.calibration.samples import Question
from infopt.errors import UsageError
from infopt.runtime.inputs import Prompt
from infopt.runtime.model import Model
from infopt.runtime.search import split_strategy
from infopt.support.progress import Progress

_NUMBER = re.compile(r"(?:(?<![\w)])-)?(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?")


@dataclass(frozen=True)
class Accuracy:
    method: str
    accuracy: float
    """The share of right answers, over all seeds."""
    standard_error: float
    gain_error: float
    """That of its difference from greedy decoding, question by question."""
    seconds: float
    """The mean for one question."""


@dataclass(frozen=True)
class AccuracyReport:
    questions: int
    seeds: int
    results: list[Accuracy]
    """Greedy decoding comes first."""


@dataclass(frozen=True)
class Trial:
    """What to try. Making one checks it."""

    strategy: str
    widths: Sequence[int]
    answer: str | None
    """A regex. The default is the last number."""
    seeds: int
    max_new_tokens: int
    temperature: float | None

    def __post_init__(self) -> None:
        if not 1 <= self.seeds <= 100:
            raise UsageError(f"--seeds must be 1 to 100, not {self.seeds}.")
        for width in self.widths:
            split_strategy({"strategy": self.strategy, "n": width, "answer": self.answer})

    def expected(self, question: Question) -> str:
        if self.answer is not None:
            return question.answer
        given = question.answer.rpartition("####")[2].strip().removeprefix("$").removesuffix("%")  # As in GSM8K.
        if not (_NUMBER.fullmatch(given) and (number := last_number(given))):
            raise UsageError(
                f"{question.place} has the answer {given!r:.40}, which is no number like 1,200.5. Write it so, or give "
                "--answer, a regex that finds other answers."
            )
        return number


def last_number(text: str) -> str | None:
    """Spelled one way, so that 1,200.50 and 1200.5 are the same."""
    found = _NUMBER.findall(text)
    return f"{Decimal(found[-1].replace(',', '')).normalize() + 0:f}" if found else None


def measure_accuracy(model: Model, questions: Sequence[Question], trial: Trial, progress: Progress) -> AccuracyReport:
    """One question at a time, as a user would wait for it. The methods take turns, each from an empty cache."""
    methods: dict[str, list[dict[str, Any]]] = {"greedy": [{"strategy": "first", "n": 1, "temperature": 0}]}
    for width in sorted({*trial.widths}):
        own = {"strategy": trial.strategy, "n": width, "temperature": trial.temperature}
        methods[f"{trial.strategy} of {width}"] = [own | {"seed": seed} for seed in range(trial.seeds)]
    shared: dict[str, Any] = {
        "answer": last_number if trial.answer is None else trial.answer,
        "max_new_tokens": trial.max_new_tokens,
    }
    is_chat = model.engine.inputs.require_tokenizer("Asking questions").has_chat_template
    scores, seconds = {name: list[float]() for name in methods}, dict.fromkeys(methods, 0.0)
    for question in progress.track(questions, "Answering"):
        prompt: Prompt = [{"role": "user", "content": question.text}] if is_chat else question.text
        for name, runs in methods.items():
            are_right = []
            for options in runs:
                model.engine.drop_prefixes()
                start = time.perf_counter()
                are_right.append(model.search(prompt, **shared | options).answer == trial.expected(question))
                seconds[name] += (time.perf_counter() - start) / len(runs) / len(questions)
            scores[name].append(statistics.fmean(are_right))
    results = []
    for name, own_scores in scores.items():
        gains = [x - y for x, y in zip(own_scores, scores["greedy"], strict=True)]
        results.append(Accuracy(name, statistics.fmean(own_scores), _error(own_scores), _error(gains), seconds[name]))
    return AccuracyReport(len(questions), trial.seeds, results)


def _error(values: list[float]) -> float:
    return statistics.stdev(values) / math.sqrt(len(values)) if len(values) > 1 else 0.0
