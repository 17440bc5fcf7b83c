"""A search's predictions and measurements so far, and the explanations of its result."""

from collections.abc import Collection, Sequence

from infopt.compile.auto.budget import EXACT, Budget
from infopt.compile.auto.candidates import Candidate, corrected, corrected_speed
from infopt.compile.pipeline.base import Choice, Pass
from infopt.compile.pipeline.recipe import spec
from infopt.compile.report.contents import Finalist, Prediction
from infopt.measure.evaluator import Measurement
from infopt.support.units import mebibytes, nats

_AIM = 0.97
"""The share of the budget to aim for. A candidate predicted at the limit would exceed it half of the time."""


class SearchHistory:
    def __init__(self, budget: Budget) -> None:
        self.budget = budget
        self.finalists: list[Finalist] = []
        """The first is the starting point."""
        self.candidates: list[Candidate] = []
        """The first of these is the starting point too."""
        self.tried: dict[Candidate, Finalist | None] = {}

    def record(self, passes: Sequence[Pass], measurement: Measurement, candidate: Candidate | None) -> Finalist:
        found = Finalist(
            passes=spec(passes),
            size=measurement.size,
            kl=measurement.kl,
            kl_error=measurement.kl_error,
            speed=measurement.speed,
            estimated_drafted_speed=measurement.drafted_speed,
            fits=self.budget.fits(measurement),
            predicted_kl=self.predicted_kl()[candidate] if candidate else None,
            predicted_tokens_per_second=self.predicted_speed(candidate) if candidate else None,
        )
        self.finalists.append(found)
        if candidate:
            self.tried[candidate] = found
        return found

    def predicted_kl(self) -> dict[Candidate, float]:
        floor = self.finalists[0].kl
        added = {each: found.kl - floor for each, found in self.tried.items() if found}
        return {each: floor + corrected(each, added) for each in self.candidates}

    def predicted_speed(self, candidate: Candidate) -> float:
        """In tokens a second. Measurements are ratios to the starting point, whose own speed stays a prediction."""
        level = self.candidates[0].tokens_per_second
        return corrected_speed(candidate, {each: level * found.speed for each, found in self.tried.items() if found})

    def promising(self) -> dict[Candidate, float]:
        """The candidates not yet tried that should fit the budget, with their predicted KL divergence."""
        latest = self.finalists[-1]
        margin = (1 + latest.kl_error / max(latest.kl, EXACT)) / _AIM
        return {
            each: kl
            for each, kl in self.predicted_kl().items()
            if each.choices and each not in self.tried and self.budget.excess(kl * margin, each.outline.size) <= 1
        }

    def frontier(self) -> list[Prediction]:
        """The candidates that are predicted to be faster than all those with a lower KL divergence."""
        found: list[Prediction] = []
        for each, kl in sorted(self.predicted_kl().items(), key=lambda item: item[1]):
            speed = self.predicted_speed(each)
            if not found or speed > found[-1].tokens_per_second:
                found.append(
                    Prediction(passes=spec(each.passes), size=each.outline.size, kl=kl, tokens_per_second=speed)
                )
        return found

    def reason(self, offer: Collection[Choice], speed: float) -> str:
        """Why the pass that offered these choices is not in the winner, whose predicted tokens/s are `speed`."""
        mildest = min(offer, key=lambda choice: choice.kl)
        name = mildest.step.name
        if measured := [found for each, found in self.tried.items() if found and name in each.names]:
            best = max(measured, key=lambda found: (found.fits, found.estimated_drafted_speed))
            outcome = "was not the best" if best.fits else "is over the budget"
            return (
                f"Measured: {best.passes} {outcome}, at a KL of {nats(best.kl)} and {best.speed:.2f}x the speed "
                f"(an estimated {best.estimated_drafted_speed:.2f}x if both speculate)."
            )
        promising = {each: kl for each, kl in self.promising().items() if name in each.names}
        if not promising:
            return (
                f"Predicted: even {spec([mildest.step])} costs a KL of {nats(mildest.kl)}, and no recipe with it fits."
            )
        if self.budget.max_kl is None:
            return f"Predicted: the closest recipe with it that fits has a KL of {nats(min(promising.values()))}."
        gain = max(map(self.predicted_speed, promising)) / speed
        untried = " The search ended before it was tried." if gain > 1 else ""
        return f"Predicted: the fastest recipe with it that fits has {gain:.2f} times the chosen one's speed.{untried}"

    def failure(self, ran_out: bool) -> str:
        closest = min(self.finalists, key=lambda each: self.budget.excess(each.kl + each.kl_error, each.size))
        message = (
            f"No recipe was found within {self.budget}{' in the time allowed' * ran_out}. The closest that was "
            f"measured is '{closest.passes}', with a KL of {nats(closest.kl)} and {mebibytes(closest.size)}."
        )
        smallest = min(self.candidates, key=lambda each: each.outline.size, default=None)
        if smallest and not ran_out and self.budget.excess(0, smallest.outline.size) > 1:
            message += f" The smallest, '{spec(smallest.passes)}', is predicted at {mebibytes(smallest.outline.size)}."
        return message
