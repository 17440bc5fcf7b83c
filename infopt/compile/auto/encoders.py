"""The search for an encoder. One is built in seconds, so each candidate is measured, and none predicted.

An encoder is bound by arithmetic. Removing sublayers, neurons and heads speeds it up, and fewer bits only shrink it.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from infopt.calibration.context import Context
from infopt.compile.auto.deadline import Deadline
from infopt.compile.pipeline.auto import PRESETS, Auto
from infopt.compile.pipeline.base import Pass
from infopt.compile.pipeline.recipe import resolved_spec
from infopt.compile.pipeline.run import Dump, Run, check_passes, run_passes
from infopt.compile.report.contents import ReportRow
from infopt.compile.report.encoders import Judge
from infopt.errors import BudgetError, UsageError
from infopt.runtime.model import Model
from infopt.support import plugins
from infopt.support.units import mebibytes

_PRESET_AGREEMENTS = dict(zip(PRESETS.values(), (1.0, 0.99, 0.95), strict=True))
_RATIOS = (0.1, 0.2, 0.35, 0.5)
_LADDERS = ("prune-mlp", "prune-heads", "skip-layers")
_BITS = (8, 6, 5, 4, 3)


@dataclass(frozen=True)
class _Candidate:
    passes: list[Pass]
    run: Run
    model: Model
    agreement: float


class EncoderSearch:
    """It takes the most bits that fit `max_size`, and then climbs each ladder while the result agrees and is faster."""

    def __init__(self, auto: Auto, start: Run, context: Context, judge: Judge, deadline: Deadline) -> None:
        if auto.min_agreement is None and auto.max_kl not in (None, *_PRESET_AGREEMENTS):
            raise UsageError("An encoder has no KL divergence. Give a preset, or say auto:min-agreement=0.99.")
        self._least = auto.min_agreement or (None if auto.max_kl is None else _PRESET_AGREEMENTS[auto.max_kl])
        self._auto, self._start, self._context, self._judge, self._deadline = auto, start, context, judge, deadline
        self.tried: list[ReportRow] = []

    def run(self, named: Sequence[Pass]) -> Run:
        best, fixed = self._measured([*named]), {*self._auto.exclude, *(each.name for each in named)}
        if self._least != 1 and "quantize" not in fixed:
            best = self._rounded(best)
        if not self._fits(best):
            raise BudgetError(
                f"No recipe meets the budget. The nearest, {self.tried[-1].passes}, has an agreement of "
                f"{self.tried[-1].agreement:.4f} and takes {mebibytes(self.tried[-1].size)}."
            )
        for name in _LADDERS if self._least not in (None, 1) else ():
            if name not in fixed:
                best = self._climbed(best, [plugins.load("pass", name)(ratio=ratio) for ratio in _RATIOS])
        return best.run

    def _rounded(self, start: _Candidate) -> _Candidate:
        for bits in _BITS:
            found = self._measured([*start.passes, plugins.load("pass", "quantize")(bits=bits)])
            if found.run.program.size <= (self._auto.max_size or found.run.program.size):
                return found if self._fits(found) else start
        return start

    def _climbed(self, best: _Candidate, rungs: list[Pass]) -> _Candidate:
        below = best.passes
        for rung in rungs:
            passes = sorted([*below, rung], key=lambda each: (each.stage, each.rank))
            try:
                check_passes(passes, self._start.program)
            except UsageError:  # The model has too few parts for this ratio, or none that can be cut.
                continue
            if self._deadline.minutes_left <= 0 or not self._fits(found := self._measured(passes)):
                break
            before, after = self._judge.speeds([best.model, found.model])
            best = found if after > before else best
        return best

    def _fits(self, found: _Candidate) -> bool:
        is_close = self._least is None or not found.passes or found.agreement >= self._least
        return is_close and found.run.program.size <= (self._auto.max_size or found.run.program.size)

    def _measured(self, passes: list[Pass]) -> _Candidate:
        run = run_passes(passes, self._context, Dump(), self._start)
        spec = resolved_spec(run.reports)
        with self._context.progress.working(f"Measuring {spec}"):
            model = self._context.compile(run.program)
            found = _Candidate(passes, run, model, self._judge.agreement(model).mean)
        self.tried.append(ReportRow(passes=spec, size=run.program.size, agreement=found.agreement))
        return found
