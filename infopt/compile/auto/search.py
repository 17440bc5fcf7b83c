"""Builds and measures the most promising candidate, corrects the predictions by it, and repeats while that pays."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

from infopt.calibration.context import Context
from infopt.compile.auto.budget import Budget
from infopt.compile.auto.candidates import Candidate
from infopt.compile.auto.clock import Clock, OutOfTime
from infopt.compile.auto.ledger import Ledger
from infopt.compile.auto.survey import Survey
from infopt.compile.pipeline.auto import Auto
from infopt.compile.pipeline.base import Pass, Stage
from infopt.compile.pipeline.recipe import DEFAULT_PASSES, installed_passes, resolve, spec
from infopt.compile.pipeline.run import Dump, Run, run_passes
from infopt.compile.report.contents import Findings
from infopt.errors import BudgetError, NumericalError, UsageError
from infopt.measure.judge import Judge, Verdict
from infopt.support.units import mebibytes, nats

_log = logging.getLogger("infopt")

_MOST_FINALISTS = 6
_FASTER, _CLOSER = 1.015, 1.1
"""How much better than the best so far a candidate must be predicted, to be worth building."""
_DRAFTER_PAYS = 1.03


@dataclass(frozen=True)
class _Trial:
    run: Run
    verdict: Verdict
    candidate: Candidate | None = None


@dataclass(frozen=True)
class Outcome:
    run: Run
    verdicts: dict[int, Verdict]
    """Those that are known, by the number of the winner's passes that had run."""
    findings: Findings


class Search:
    """`given` are the passes that were named beside `auto`. They are applied as they are."""

    def __init__(self, auto: Auto, given: Sequence[Pass], start: Run, context: Context, judge: Judge, clock: Clock):
        self._context, self._timed, self._judge, self._clock = context, context.with_progress(clock), judge, clock
        self._survey = Survey(self._timed, clock, auto.max_kl, judge.machine)
        self._drafters = [each for each in given if each.stage >= Stage.DRAFTING]

        run = run_passes([each for each in given if each.stage < Stage.DRAFTING], context, Dump(), start)
        self._start = self._best = _Trial(run, base := judge.verdict(run.program))
        rounding = base.kl + base.kl_error if run is start else 0
        reserved = sum(change.added_bytes for each in self._drafters if (change := each.foresee(run.program)))
        self._budget = Budget(auto.max_kl, auto.max_size, rounding, reserved)
        self._ledger, self._gains = Ledger(self._budget), dict[str, float]()
        self._ledger.note([], base, None)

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
                if kind.stage == Stage.DRAFTING and self._budget.fits(self._best.verdict):
                    self._try_drafter(kind)
        except OutOfTime:
            ran_out = True
        if not self._budget.fits(self._best.verdict):
            raise BudgetError(self._ledger.failure(ran_out))
        if ran_out:
            _log.warning("The search ran out of time, so this is the best that it verified. Run it again to go on.")
        verdicts = {len(trial.run.reports): trial.verdict for trial in (self._start, self._best)}
        findings = self._findings(ran_out)
        return Outcome(run_passes(self._drafters, self._context, Dump(), self._best.run), verdicts, findings)

    def _compress(self, kinds: list[type[Pass]]) -> None:
        quick = [each for each in resolve(DEFAULT_PASSES) if isinstance(each, Pass) and type(each) in kinds]
        if quick and self._budget.max_kl != 0:
            self._try(quick)  # It takes seconds, and is something to return if time runs out.
        self._ledger.candidates = self._survey.candidates(kinds, self._start.run.program)
        while len(self._ledger.tried) < _MOST_FINALISTS and (candidate := self._most_promising()):
            self._ledger.tried[candidate] = None
            self._try(candidate.passes, candidate)

    def _most_promising(self) -> Candidate | None:
        hopeful, best = self._ledger.hopeful(), self._best
        has_result = self._budget.fits(best.verdict)
        if not hopeful:
            return None if has_result or self._ledger.tried else self._long_shot()
        if self._budget.max_kl is None:
            found = min(hopeful, key=hopeful.__getitem__)
            is_better = hopeful[found] * _CLOSER < best.verdict.kl
        else:
            found = max(hopeful, key=lambda each: each.tokens_per_second)
            is_better = found.tokens_per_second > _FASTER * self._predicted_speed()
        return found if is_better or not has_result else None

    def _long_shot(self) -> Candidate | None:
        """Predictions may be too high until one has been measured, and a failure should say how close one can get."""
        small = [x for x in self._ledger.candidates if x.choices and self._budget.excess(0, x.outline.size) <= 1]
        return min(small, key=lambda each: each.kl, default=None)

    def _predicted_speed(self) -> float:
        """Of the best so far, on the cost model's scale."""
        if self._best.candidate:
            return self._best.candidate.tokens_per_second
        return self._ledger.candidates[0].tokens_per_second * self._best.verdict.speed

    def _try(self, passes: list[Pass], candidate: Candidate | None = None) -> None:
        self._clock.say(f"Trying {spec(passes)}")
        try:
            run = run_passes(passes, self._timed, Dump(), self._start.run)
            trial = _Trial(run, self._judge.verdict(run.program, self._best.verdict), candidate)
        except (UsageError, NumericalError) as error:
            _log.warning("Leaving out %s. %s", spec(passes), error)
            return
        found = self._ledger.note(passes, trial.verdict, candidate)
        side = "Within" if found.fits else "Over"
        self._clock.say(
            f"{side} the budget: KL {nats(found.kl)}, {mebibytes(found.size)}, {found.speed:.2f}x the speed"
        )
        self._best = max(self._best, trial, key=lambda each: self._budget.merit(each.verdict))

    def _try_drafter(self, kind: type[Pass]) -> None:
        """It changes no output, so it is kept if it fits and answers come faster."""
        for choice in self._survey.ask(kind, self._best.run.program):
            self._clock.say(f"Trying {spec([choice.step])}")
            try:
                run = run_passes([choice.step], self._timed, Dump(), self._best.run)
                verdict = self._judge.verdict(run.program, self._best.verdict)
            except (UsageError, NumericalError) as error:
                self._left_out[kind.name] = str(error)
                continue
            gain = self._judge.drafting_gain(verdict, self._best.verdict)
            result = f"Measured: answers came {gain:.2f} times as fast with it, and it made {mebibytes(verdict.size)}."
            self._clock.say(result)
            if gain >= _DRAFTER_PAYS and self._budget.fits(verdict):
                self._best, self._gains[kind.name] = _Trial(run, verdict, self._best.candidate), gain
                return
            self._left_out[kind.name] = result

    def _findings(self, ran_out: bool) -> Findings:
        ledger, reasons = self._ledger, self._survey.refusals | self._left_out
        for kind in self._kinds:
            if ledger.candidates and kind.stage < Stage.DRAFTING and (offer := self._survey.offers.get(kind.name)):
                reasons[kind.name] = ledger.reason(offer, self._predicted_speed())
            reasons.setdefault(kind.name, "Time ran out before it was weighed.")
        chosen = {each.name for each in self._best.run.reports}
        return Findings(
            max_kl=self._budget.max_kl,
            max_size=self._budget.max_size,
            seconds=round(self._clock.seconds, 1),
            ran_out_of_time=ran_out,
            finalists=ledger.finalists,
            drafter_gains=self._gains,
            frontier=ledger.frontier(),
            left_out={x.name: reasons[x.name] for x in installed_passes() if x.name in reasons.keys() - chosen},
        )
