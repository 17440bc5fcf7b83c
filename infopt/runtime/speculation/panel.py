"""Asks the drafters, and turns their guesses into probabilities that experience keeps calibrated.

A token's score is the sum of a weight for each guess that names it. A softmax over the guessed tokens and "none of
them" gives the probabilities, so agreement raises a token and a strong rival lowers it. Each outcome moves the weights
by one gradient step. The root's guesses are scored even when none is sent to the model, so drafting that has backed
off comes back when the text allows.
"""

import math
import statistics
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field

from infopt.runtime.executor import Floats
from infopt.runtime.speculation.drafter import Drafter, Guess, Kind, Path

_BASE_SCORE = -3.5
_FIRST_CERTAINTY, _MOST_CERTAINTY = 4.0, 30.0
"""A weight's step is its error over the information seen so far, which is capped so that it follows new text."""
_GREATEST_SCORE = 30
_GOOD_NODES = 0.25
"""For each token, how many nodes will gain as much from a costly drafter as the one that it is first asked at."""
_PATIENCE = 100
"""Steps for which a costly drafter is passed over before one of its timings is forgotten."""


@dataclass(frozen=True, slots=True)
class Ballot:
    """The guesses at one node."""

    guesses: dict[Drafter, list[Guess]]
    probabilities: dict[int, float]

    def backers(self, token: int) -> list[str]:
        return [each.name for each, guesses in self.guesses.items() if any(guess[0] == token for guess in guesses)]


@dataclass(slots=True)
class _Weight:
    value: float
    certainty: float = _FIRST_CERTAINTY


@dataclass
class _Record:
    """How a costly drafter has done."""

    accuracy: float = 0.7
    times: deque[float] = field(default_factory=lambda: deque([0.0, 0.0], maxlen=9))
    """The median is taken, since a first guess also reads the prompt. The zeros make sure that it is tried."""
    idle_steps: int = 0
    surcharge: float = 0
    """A guess's share of the drafter's backlog."""


class Panel:
    def __init__(self, drafters: Sequence[Drafter]) -> None:
        self._weights: dict[Drafter, dict[Kind, _Weight]] = {drafter: {} for drafter in drafters}
        self._cheap = [drafter for drafter in drafters if not drafter.is_costly]
        self._records = {drafter: _Record() for drafter in drafters if drafter.is_costly}

    def begin(self, tokens: list[int], hidden: Floats, slot: int, horizon: int, is_alone: bool) -> None:
        """`horizon` is how many more tokens are expected. Reading the sequence has to be repaid within those."""
        for drafter in self._weights:
            drafter.begin(tokens, hidden, slot)
        for drafter, record in self._records.items():
            is_usable = is_alone or not drafter.holds_one_sequence
            record.surcharge = drafter.backlog_seconds() / (_GOOD_NODES * horizon) if is_usable else math.inf
            # A drafter that is passed over slowly earns another trial.
            record.accuracy, record.idle_steps = min(record.accuracy + 0.0005, 1), record.idle_steps + 1
            if record.idle_steps % _PATIENCE == 0:
                record.times.append(0)

    def ask(self, path: Path, worth: float) -> Ballot:
        """`worth` is the seconds that a certain guess here would save."""
        guesses = {drafter: drafter.guess(path) for drafter in self._cheap}
        probabilities = self._probabilities(guesses)
        for drafter, record in self._records.items():
            doubt = 1 - max(probabilities.values(), default=0)  # It adds less, the surer the others are.
            if worth * record.accuracy * doubt**2 > statistics.median(record.times) + record.surcharge:
                start = time.perf_counter()
                guesses[drafter] = drafter.guess(path)
                record.times.append(time.perf_counter() - start)
                probabilities, record.idle_steps, record.surcharge = self._probabilities(guesses), 0, 0
        return Ballot(guesses, probabilities)

    def learn(self, ballot: Ballot, outcome: int) -> None:
        for drafter, guesses in ballot.guesses.items():
            weights = self._weights[drafter]
            for token, kind in guesses:
                weight, expected = weights[kind], ballot.probabilities[token]
                weight.certainty = min(weight.certainty + expected * (1 - expected), _MOST_CERTAINTY)
                weight.value += ((token == outcome) - expected) / weight.certainty
            if guesses and (record := self._records.get(drafter)):
                record.accuracy += 0.03 * ((guesses[0][0] == outcome) - record.accuracy)

    def _probabilities(self, guesses: dict[Drafter, list[Guess]]) -> dict[int, float]:
        scores: dict[int, float] = {}
        for drafter, own in guesses.items():
            weights = self._weights[drafter]
            for token, kind in own:
                if kind not in weights:
                    weights[kind] = _Weight(drafter.trust(kind))
                scores[token] = scores.get(token, _BASE_SCORE) + weights[kind].value
        odds = {token: math.exp(min(score, _GREATEST_SCORE)) for token, score in scores.items()}
        total = 1 + sum(odds.values())
        return {token: each / total for token, each in odds.items()}
