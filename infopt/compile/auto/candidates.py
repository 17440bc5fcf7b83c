"""Combines the passes' choices into recipes, and predicts each one's quality, speed and size."""

import math
import statistics
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from infopt.compile.auto.roofline import Roofline
from infopt.compile.pipeline.base import Choice, Pass
from infopt.ir.outline import Outline

_NEGLIGIBLE_KL = 1e-3


@dataclass(frozen=True, eq=False)
class Candidate:
    choices: tuple[Choice, ...]
    outline: Outline
    tokens_per_second: float

    @property
    def passes(self) -> list[Pass]:
        return [choice.step for choice in self.choices]

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(choice.step.name for choice in self.choices)

    @property
    def kl(self) -> float:
        """Small independent errors add up."""
        return sum(choice.kl for choice in self.choices)


def combine(base: Outline, offers: Iterable[Sequence[Choice]], roofline: Roofline, most_kl: float) -> list[Candidate]:
    """Recipes of at most one choice from each offer, which come in the order that their passes run.

    A choice's worth depends on the others: there is less to gain from skipping a weight once it has fewer bits. So
    each recipe is costed whole. Each set of passes keeps its own best recipes, in case a prediction proves wrong.
    """

    def extended(candidate: Candidate, choice: Choice) -> Candidate:
        outline = candidate.outline.after(choice.change)
        return Candidate((*candidate.choices, choice), outline, roofline.tokens_per_second(outline))

    bare = Candidate((), base, roofline.tokens_per_second(base))
    families = [[bare]]
    for offer in offers:
        useful = [alone.choices[0] for alone in _pareto_front([extended(bare, choice) for choice in offer])]
        families += [
            _pareto_front(
                [extended(each, choice) for each in family for choice in useful if each.kl + choice.kl <= most_kl]
            )
            for family in families
        ]
    return [candidate for family in families for candidate in family]


def _pareto_front(candidates: list[Candidate]) -> list[Candidate]:
    """Those that are faster, or smaller, than every one that is closer to the source."""
    kept, fastest, smallest = [], 0.0, math.inf
    for each in sorted(candidates, key=lambda each: (each.kl, -each.tokens_per_second)):
        if each.tokens_per_second > fastest or each.outline.size < smallest:
            kept.append(each)
            fastest, smallest = max(fastest, each.tokens_per_second), min(smallest, each.outline.size)
    return kept


def corrected(candidate: Candidate, measured: Mapping[Candidate, float]) -> float:
    """Its KL divergence, given those that were measured."""
    errors = {each: kl / each.kl for each, kl in measured.items() if each.kl > 0 < kl}
    return candidate.kl * _likely_error(candidate, errors)


def corrected_speed(candidate: Candidate, measured: Mapping[Candidate, float]) -> float:
    """The same for its tokens a second."""
    errors = {each: speed / each.tokens_per_second for each, speed in measured.items()}
    return candidate.tokens_per_second * _likely_error(candidate, errors)


def _likely_error(candidate: Candidate, errors: Mapping[Candidate, float]) -> float:
    """The factor by which predictions were off for the measured candidates most like it.

    One that had a pass that it lacks does not count, since that pass may be the one to blame.
    """
    like = {each: math.log(error) for each, error in errors.items() if {*each.names} <= {*candidate.names}}
    weights = [(0.05 + _distance(candidate, each)) ** -2 for each in like]
    return math.exp(statistics.fmean(like.values(), weights)) if like else 1


def _distance(candidate: Candidate, other: Candidate) -> float:
    theirs = {choice.step.name: choice.kl for choice in other.choices}
    pairs = ((choice.kl, theirs.get(choice.step.name, 0)) for choice in candidate.choices)
    return sum(abs(math.log((a + _NEGLIGIBLE_KL) / (b + _NEGLIGIBLE_KL))) for a, b in pairs)
