"""The search for a model with an encoder. The cost model knows only decoders, so each candidate is measured."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from infopt.calibration.context import Context
from infopt.compile.auto.deadline import Deadline
from infopt.compile.pipeline.auto import PRESETS, Auto
from infopt.compile.pipeline.base import Pass
from infopt.compile.pipeline.recipe import resolved_spec
from infopt.compile.pipeline.run import Dump, Run, check_passes, run_passes
from infopt.compile.report.contents import ReportRow
from infopt.compile.report.encoders import EncoderEvaluator
from infopt.errors import BudgetError, UsageError
from infopt.measure.evaluator import Evaluator
from infopt.runtime.model import Model
from infopt.support import plugins
from infopt.support.units import mebibytes, nats

_PRESET_AGREEMENTS = dict(zip(PRESETS.values(), (1.0, 0.99, 0.95), strict=True))
_BITS = (8, 6, 5, 4, 3)
_REMOVALS = dict.fromkeys(
    ["prune-mlp", "prune-heads", "skip-layers"], tuple({"ratio": x} for x in (0.1, 0.2, 0.35, 0.5))
)


@dataclass(frozen=True)
class _Candidate:
    passes: list[Pass]
    run: Run
    model: Model
    row: ReportRow


class LadderSearch(ABC):
    """It takes the most bits that fit `max_size`, and then climbs each ladder while the result is within the budget.

    A rung is kept if it is faster than the best so far.
    """

    ladders: ClassVar[dict[str, tuple[dict[str, Any], ...]]]
    """For each pass, its options on each rung."""

    def __init__(self, auto: Auto, start: Run, context: Context, deadline: Deadline, most_loss: float | None) -> None:
        self._auto, self._start, self._context = auto, start, context
        self._deadline, self._most_loss = deadline, most_loss
        self.tried: list[ReportRow] = []

    @abstractmethod
    def _quality(self, model: Model) -> dict[str, Any]:
        """A field of a `ReportRow`: its `kl` or its `agreement`."""

    @abstractmethod
    def _speeds(self, models: Sequence[Model]) -> list[float]: ...

    def run(self, named: Sequence[Pass]) -> Run:
        best, fixed = self._measured([*named]), {*self._auto.exclude, *(each.name for each in named)}
        if self._most_loss != 0 and "quantize" not in fixed:
            best = self._rounded(best)
        if not self._fits(best):
            row = self.tried[-1]
            has = f"a KL divergence of {nats(row.kl)}" if row.kl is not None else f"an agreement of {row.agreement:.4f}"
            raise BudgetError(
                f"No recipe meets the budget. The nearest, {row.passes}, has {has} and takes {mebibytes(row.size)}."
            )
        for name, rungs in self.ladders.items() if self._most_loss else ():
            if name not in fixed:
                best = self._climbed(best, [plugins.load("pass", name)(**options) for options in rungs])
        return best.run

    def _rounded(self, start: _Candidate) -> _Candidate:
        for bits in _BITS:
            found = self._measured([*start.passes, plugins.load("pass", "quantize")(bits=bits)])
            if found.row.size <= (self._auto.max_size or found.row.size):
                return found if self._fits(found) else start
        return start

    def _climbed(self, best: _Candidate, rungs: list[Pass]) -> _Candidate:
        below = [each for each in best.passes if each.name != rungs[0].name]
        for rung in rungs:
            passes = sorted([*below, rung], key=lambda each: (each.stage, each.rank))
            try:
                check_passes(passes, self._start.program)
            except UsageError:  # The model has too few parts for this ratio, or none that can be cut.
                continue
            if self._deadline.minutes_left <= 0 or not self._is_close(found := self._measured(passes)):
                break
            before, after = self._speeds([best.model, found.model])
            best = found if after > before and self._fits(found) else best
        return best

    def _is_close(self, found: _Candidate) -> bool:
        loss = found.row.kl or 0 if found.row.agreement is None else 1 - found.row.agreement
        return self._most_loss is None or not found.passes or loss <= self._most_loss

    def _fits(self, found: _Candidate) -> bool:
        return self._is_close(found) and found.row.size <= (self._auto.max_size or found.row.size)

    def _measured(self, passes: list[Pass]) -> _Candidate:
        run = run_passes(passes, self._context, Dump(), self._start)
        spec = resolved_spec(run.reports)
        with self._context.progress.working(f"Measuring {spec}"):
            model = self._context.compile(run.program)
            self.tried.append(ReportRow(passes=spec, size=run.program.size, **self._quality(model)))
        return _Candidate(passes, run, model, self.tried[-1])


class EncoderSearch(LadderSearch):
    """An encoder is bound by arithmetic. Removing parts speeds it up, and fewer bits only shrink it."""

    ladders = _REMOVALS

    def __init__(
        self, auto: Auto, start: Run, context: Context, deadline: Deadline, evaluator: EncoderEvaluator
    ) -> None:
        if auto.min_agreement is None and auto.max_kl not in (None, *_PRESET_AGREEMENTS):
            raise UsageError("An encoder has no KL divergence. Give a preset, or say auto:min-agreement=0.99.")
        least = auto.min_agreement or (None if auto.max_kl is None else _PRESET_AGREEMENTS[auto.max_kl])
        super().__init__(auto, start, context, deadline, None if least is None else 1 - least)
        self._evaluator = evaluator

    def _quality(self, model: Model) -> dict[str, Any]:
        return {"agreement": self._evaluator.agreement(model).mean}

    def _speeds(self, models: Sequence[Model]) -> list[float]:
        return self._evaluator.speeds(models)


class EncoderDecoderSearch(LadderSearch):
    ladders: ClassVar = {"quantize": ({"bits": 6}, {"bits": 5}, {"bits": 4}), **_REMOVALS}

    def __init__(self, auto: Auto, start: Run, context: Context, deadline: Deadline, evaluator: Evaluator) -> None:
        super().__init__(auto, start, context, deadline, auto.max_kl)
        self._evaluator = evaluator

    def _quality(self, model: Model) -> dict[str, Any]:
        return {"kl": self._evaluator.divergence(model)}

    def _speeds(self, models: Sequence[Model]) -> list[float]:
        return self._evaluator.outputs_per_second(models)
