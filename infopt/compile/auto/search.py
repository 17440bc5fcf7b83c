"""Builds and measures the most promising candidate, corrects the predictions, and repeats while a gain is likely."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

from infopt.calibration.context import Context
from infopt.compile.auto.budget import Budget
from infopt.compile.auto.candidates import Candidate
from infopt.compile.auto.deadline import Deadline, OutOfTime
from infopt.compile.auto.history import SearchHistory
from infopt.compile.auto.search_space import SearchSpace
from infopt.compile.pipeline.auto import Auto
from infopt.compile.pipeline.base import Pass, Stage
from infopt.compile.pipeline.recipe import DEFAULT_PASSES, installed_passes, resolve, spec
from infopt.compile.pipeline.run import Dump, Run, run_passes
from infopt.compile.report.contents import Findings
from infopt.errors import BudgetError, NumericalError, UsageError
from infopt.measure.evaluator import Evaluator, Measurement
from infopt.support.units import mebibytes, nats

_log = logging.getLogger("infopt")

_MOST_FINALISTS = 6
_FASTER, _CLOSER = 1.015, 1.1
"""How much better than the best so far a candidate must be predicted, to be worth building."""
_LEAST_DRAFTER_GAIN = 1.03


@dataclass(frozen=True)
class _Trial:
    run: Run
    measurement: Measurement
    candidate: Candidate | None = None


@dataclass(frozen=True)
class Outcome:
    run: Run
    measurements: dict[int, Measurement]
    """Keyed by how many of the winner's passes had run."""
    findings: Findings


class Search:
    """`given` are the passes that were named beside `auto`. They are applied as they are."""

    def __init__(
        self, auto: Auto, given: Sequence[Pass], start: Run, context: Context, evaluator: Evaluator, deadline: Deadline
    ):
        self._context, self._timed = context, context.with_progress(deadline)
        self._evaluator, self._deadline = evaluator, deadline
        self._space = SearchSpace(self._timed, deadline, auto.max_kl, evaluator.machine)
        self._drafters = [each for each in given if each.stage >= Stage.DRAFTING]

        run = run_passes([each for each in given if each.stage < Stage.DRAFTING], context, Dump(), start)
        self._start = self._best = _Trial(run, base := evaluator.measure(run.program))
        rounding = base.kl + base.kl_error if run is start else 0
        reserved = sum(change.added_bytes for each in self._drafters if (change := each.foresee(run.program)))
        self._budget = Budget(auto.max_kl, auto.max_size, rounding, reserved)
        self._history, self._gains = SearchHistory(self._budget), dict[str, float]()
        self._history.record([], base, None)

        present = {each.name for each in run.reports} | {each.name for each in given}
        past = max((Stage[each.stage] for each in run.reports if Stage[each.stage] < Stage.FUSION), default=0)
        kinds = [kind for kind in installed_passes() if kind.stage < Stage.FUSION and kind.name not in present]
        self._left_out = {x.name: "Its stage is past." for x in kinds if x.stage <= past and x.stage != Stage.DRAFTING}
        self._left_out |= dict.fromkeys(auto.exclude, "It was excluded.")
        self._kinds = [kind for kind in kinds if kind.name not in self._left_out]

    def run(self) -> Outcome:
        ran_out = False
        try:
            self._compress([kind for kind in self._kinds if kind.stage < Stage.DRAFTING])
            for kind in self._kinds:
                if kind.stage == Stage.DRAFTING and self._budget.fits(self._best.measurement):
                    self._try_drafter(kind)
        except OutOfTime:
            ran_out = True
        if not self._budget.fits(self._best.measurement):
            raise BudgetError(self._history.failure(ran_out))
        if ran_out:
            _log.warning("The search ran out of time, so this is the best that it verified. Run it again to go on.")
        measurements = {len(trial.run.reports): trial.measurement for trial in (self._start, self._best)}
        findings = self._findings(ran_out)
        return Outcome(run_passes(self._drafters, self._context, Dump(), self._best.run), measurements, findings)

    def _compress(self, kinds: list[type[Pass]]) -> None:
        quick = [each for each in resolve(DEFAULT_PASSES) if isinstance(each, Pass) and type(each) in kinds]
        if quick and self._budget.max_kl != 0:
            self._try(quick)  # It takes seconds, and gives a result in case time runs out.
        self._history.candidates = self._space.candidates(kinds, self._start.run.program)
        while len(self._history.tried) < _MOST_FINALISTS and (candidate := self._most_promising()):
            self._history.tried[candidate] = None
            self._try(candidate.passes, candidate)

    def _most_promising(self) -> Candidate | None:
        promising, best = self._history.promising(), self._best
        has_result = self._budget.fits(best.measurement)
        if not promising:
            return None if has_result or self._history.tried else self._best_over_budget()
        if self._budget.max_kl is None:
            found = min(promising, key=promising.__getitem__)
            is_better = promising[found] * _CLOSER < best.measurement.kl
        else:
            found = max(promising, key=self._history.predicted_speed)
            is_better = self._history.predicted_speed(found) > _FASTER * self._predicted_speed()
        return found if is_better or not has_result else None

    def _best_over_budget(self) -> Candidate | None:
        """For when none is predicted to fit. Predictions may be too high, and a failure should cite a measurement."""
        small = [x for x in self._history.candidates if x.choices and self._budget.excess(0, x.outline.size) <= 1]
        return min(small, key=lambda each: each.kl, default=None)

    def _predicted_speed(self) -> float:
        """Of the best so far, on the cost model's scale."""
        if self._best.candidate:
            return self._history.predicted_speed(self._best.candidate)
        return self._history.candidates[0].tokens_per_second * self._best.measurement.speed

    def _try(self, passes: list[Pass], candidate: Candidate | None = None) -> None:
        self._deadline.say(f"Trying {spec(passes)}")
        try:
            run = run_passes(passes, self._timed, Dump(), self._start.run)
            trial = _Trial(run, self._evaluator.measure(run.program, self._best.measurement), candidate)
        except (UsageError, NumericalError) as error:
            _log.warning("Leaving out %s. %s", spec(passes), error)
            return
        found = self._history.record(passes, trial.measurement, candidate)
        side = "Within" if found.fits else "Over"
        self._deadline.say(
            f"{side} the budget: KL {nats(found.kl)}, {mebibytes(found.size)}, {found.speed:.2f}x the speed"
        )
        self._best = max(self._best, trial, key=lambda each: self._budget.score(each.measurement))

    def _try_drafter(self, kind: type[Pass]) -> None:
        """A drafter does not change the output, so it is kept if it fits the budget and speeds up generation."""
        for choice in self._space.ask(kind, self._best.run.program):
            self._deadline.say(f"Trying {spec([choice.step])}")
            try:
                run = run_passes([choice.step], self._timed, Dump(), self._best.run)
                measurement = self._evaluator.measure(run.program, self._best.measurement)
            except (UsageError, NumericalError) as error:
                self._left_out[kind.name] = str(error)
                continue
            gain = self._evaluator.drafting_gain(measurement, self._best.measurement)
            size = mebibytes(measurement.size)
            result = f"Measured: answers came {gain:.2f} times as fast with it, and it made {size}."
            self._deadline.say(result)
            if gain >= _LEAST_DRAFTER_GAIN and self._budget.fits(measurement):
                self._best, self._gains[kind.name] = _Trial(run, measurement, self._best.candidate), gain
                return
            self._left_out[kind.name] = result

    def _findings(self, ran_out: bool) -> Findings:
        history, reasons = self._history, self._space.refusals | self._left_out
        for kind in self._kinds:
            if history.candidates and kind.stage < Stage.DRAFTING and (offer := self._space.offers.get(kind.name)):
                reasons[kind.name] = history.reason(offer, self._predicted_speed())
            reasons.setdefault(kind.name, "Time ran out before it was weighed.")
        chosen = {each.name for each in self._best.run.reports}
        return Findings(
            max_kl=self._budget.max_kl,
            max_size=self._budget.max_size,
            seconds=round(self._deadline.seconds, 1),
            ran_out_of_time=ran_out,
            finalists=history.finalists,
            drafter_gains=self._gains,
            frontier=history.frontier(),
            left_out={x.name: reasons[x.name] for x in installed_passes() if x.name in reasons.keys() - chosen},
        )
