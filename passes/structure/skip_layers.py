"""A sublayer only adds to the residual stream, so the model runs without it, and reads that many fewer weights.

Attention and MLP go separately, since attention is mostly missed less (He et al., 2024). Its cache goes with it.
"""

import re
from typing import Annotated, Self

from pydantic import BeforeValidator, Field, model_validator

from infopt.calibration.context import Context, Record
from infopt.calibration.study import Study
from infopt.compile.pipeline.base import Choice, Limits, Pass, Stage
from infopt.errors import UsageError
from infopt.ir import Program, Sublayer, ops, sublayers
from infopt.ir.outline import Change
from infopt.support.options import Many

from .pruning import forecast
from .pruning.repair import counterparts, repair
from .pruning.search import check_ratio, count_for, search
from .pruning.surgery import remove_sublayers

_DEFAULT_RATIO = 0.1


def _spelled(layer: object) -> str:
    if not (match := re.fullmatch(r"(\d+)(\.attn|\.recurrent|\.mlp|\.experts)?", str(layer).strip())):
        raise ValueError(
            f"'{layer}' is not a layer such as 3, or a sublayer such as 7.attn, 7.recurrent, 7.mlp or 7.experts"
        )
    return f"{int(match[1])}{match[2] or ''}"


class SkipLayers(Pass):
    """Remove the sublayers that matter least, or those that you name."""

    name = "skip-layers"
    stage = Stage.STRUCTURE
    rank = -3  # First of all, so that layers have the numbers that the source gives them.
    takes_encoders = True

    ratio: float | None = Field(default=None, gt=0, lt=1)
    """The share of the sublayers to remove. It is 0.1 unless layers are named."""
    layers: Many[Annotated[str, BeforeValidator(_spelled)]] = ()
    """Layers such as 3, or sublayers such as 7.attn, 7.recurrent, 7.mlp and 7.experts, counted from zero."""
    repair: bool = True
    """Fit the last linear of each remaining sublayer to make up for what is gone."""

    @model_validator(mode="after")
    def _one_way_to_choose(self) -> Self:
        if self.ratio is not None and self.layers:
            raise ValueError("give either ratio or layers, not both")
        return self

    def check(self, program: Program) -> None:
        if self.layers:
            self._named(program)
        else:
            check_ratio(self.ratio or _DEFAULT_RATIO, program, self.name)

    def preview(self, program: Program) -> None:
        remove_sublayers(program.main, self._named(program))
        program.prune()

    def foresee(self, program: Program) -> Change:
        """Attention is mostly missed less, so it is taken to go first."""
        if self.layers:
            return forecast.without(program, self._named(program))
        likely = sorted(sublayers(program.main)[1:], key=lambda each: not each.mixes_tokens)
        return forecast.without(program, likely[: count_for(self.ratio or _DEFAULT_RATIO, program)])

    @classmethod
    def choices(cls, program: Program, context: Context, limits: Limits) -> list[Choice]:
        """They name the sublayers that do least harm for their weights, which saves measuring them one by one."""
        if not limits.kl:
            return []
        sensitivities = forecast.sensitivities(program, context)
        ranked = sorted(
            sensitivities, key=lambda each: sensitivities[each].whole / forecast.weight_count(program, each)
        )
        ranked.remove(next(each for each in reversed(ranked) if each.mixes_tokens))
        return [
            Choice(
                cls(layers=tuple(each.name for each in some)),
                sum(sensitivities[x].whole for x in some),
                forecast.without(program, some),
            )
            for count in sorted({count_for(ratio, program) for ratio in forecast.RATIOS})
            if (some := ranked[:count])
        ]

    def run(self, program: Program, context: Context) -> Record:
        study, before = Study(program, context), program.copy()
        everything, goals = sublayers(program.main), counterparts(program, before)
        removed = self._named(program) if self.layers else self._searched(program, study)
        for survivor, total in remove_sublayers(program.main, removed).items():
            if survivor.target is ops.add:  # The sublayer before a gap should do the work of those in it too.
                goals[survivor] = goals[total]
        program.prune()
        names = [each.name for each in removed]
        if self.repair:
            repair(program, before, goals, study, names)
        return {"removed": [*names], "of": len(everything), **study.costs(before, program)}

    def _searched(self, program: Program, study: Study) -> list[Sublayer]:
        def choose() -> list[str]:
            return [each.name for each in search(program, count, lambda _: 1, self.repair, study)]

        count = count_for(self.ratio or _DEFAULT_RATIO, program)
        names = study.remember_json((self.name, count, self.repair), choose)
        return [each for each in sublayers(program.main) if each.name in names]

    def _named(self, program: Program) -> list[Sublayer]:
        everything = sublayers(program.main)
        known = {name for each in everything for name in (each.name, str(each.layer))}
        if missing := [name for name in self.layers if name not in known]:
            own = [each.name for each in everything if each.layer == int(missing[0].partition(".")[0])]
            last = everything[-1].layer
            has = f"that layer has {' and '.join(own)}" if own else f"the model's layers are 0 to {last}"
            raise UsageError(f"The pass '{self.name}' cannot skip {missing[0]}: {has}.")
        named = [each for each in everything if {each.name, str(each.layer)}.intersection(self.layers)]
        if all(each in named for each in everything if each.mixes_tokens):
            raise UsageError(
                f"The pass '{self.name}' must leave one attention or recurrent sublayer, or no token would see another."
            )
        return named
