"""A model is smaller without the experts that add least, and a step is faster if each token uses fewer.

The router stays whole. A dropped expert gets a score that never wins, so its tokens go to their next choice.
"""

import torch
from pydantic import Field, model_validator
from torch import fx

from infopt.calibration.context import Context, Record
from infopt.calibration.study import Study
from infopt.calibration.usage import expert_importances
from infopt.compile.pipeline.base import Choice, Limits, Pass, Stage
from infopt.errors import InvalidProgramError, UsageError
from infopt.ir import FloatWeight, Program, ops, widths
from infopt.ir.analysis import ancestors
from infopt.ir.mixtures import Mixture, mixtures
from infopt.ir.ops.columns import rearrangement, source_columns
from infopt.ir.outline import Change
from infopt.ir.program import attributes, operands

_DEFAULT_RATIO = 0.25
_LOWEST_SCORE, _DROPPED = -1e29, -1e30


class PruneExperts(Pass):
    """Drop the routed experts that add least, or have each token use fewer, or both."""

    name = "prune-experts"
    stage = Stage.STRUCTURE

    ratio: float | None = Field(default=None, gt=0, lt=1)
    """The share of each layer's experts to drop, for a smaller model. It is 0.25 unless top_k is given."""
    top_k: int | None = Field(default=None, ge=1)
    """How many experts each token uses, for a faster model. The default is as many as before."""

    @model_validator(mode="before")
    @classmethod
    def _drop_by_default(cls, given: dict[str, object]) -> dict[str, object]:
        return given | {"ratio": _DEFAULT_RATIO} if given.get("ratio") is given.get("top_k") is None else given

    def check(self, program: Program) -> None:
        if not (found := mixtures(program.main)):
            raise UsageError(f"The pass '{self.name}' has nothing to do: the model has no routed experts.")
        if any(each.choices.target is not ops.top_k for each in found):
            raise UsageError(f"The pass '{self.name}' needs a router that chooses the experts with the highest scores.")
        for each in found:
            used, left = _used(each), self._left(each)
            if self.top_k and self.top_k >= used:
                raise UsageError(
                    f"The pass '{self.name}' needs a top_k below the {used} experts that a token uses now."
                )
            if self.ratio and not (self.top_k or used) <= left < each.experts:
                raise UsageError(
                    f"The pass '{self.name}' cannot meet ratio={self.ratio:g}, which leaves {left} of {each.experts} "
                    f"experts. It must drop one or more, and leave the {self.top_k or used} that a token uses."
                )
        self.preview(program.copy())

    def preview(self, program: Program) -> None:
        if self.top_k:
            width = widths(program, program.main)
            try:
                for each in mixtures(program.main):
                    _choose_fewer(each, self.top_k, width)
                widths(program, program.main)
            except InvalidProgramError as error:
                raise UsageError(f"This model's router cannot be given another top_k: {error}.") from None

    def foresee(self, program: Program) -> Change:
        first = mixtures(program.main)[0]
        kept, used = self._left(first) / first.experts, (self.top_k or _used(first)) / _used(first)
        return Change(kept={"experts": kept}, routed=used / kept, calibrates=True)

    @classmethod
    def choices(cls, program: Program, context: Context, limits: Limits) -> list[Choice]:
        """Each is measured. Dropping experts makes no step faster, but it may meet a limit on size."""
        if not mixtures(program.main):
            raise UsageError("The model has no routed experts.")
        used, found = min(map(_used, mixtures(program.main))), list[Choice]()
        fewer = [cls(top_k=k) for k in sorted({used * eighths // 8 for eighths in (7, 6, 4)} - {0}, reverse=True)]
        for steps in (fewer, [cls(ratio=ratio) for ratio in (0.125, 0.25)]) if limits.kl else ():
            for step in filter(lambda step: step._is_possible(program), steps):
                found.append(Choice(step, step._measured_kl(program, context), step.foresee(program)))
                if found[-1].kl > limits.kl:
                    break
        return found

    def run(self, program: Program, context: Context) -> Record:
        study, before = Study(program, context), program.copy()
        self.preview(program)
        dropped = []
        if self.ratio:
            importances = expert_importances(program, Study(program, context) if self.top_k else study)
            for each, own in zip(mixtures(program.main), importances, strict=True):
                dropped.append(sorted(own.argsort(stable=True)[: each.experts - self._left(each)].tolist()))
                _drop(program, each, dropped[-1])
        program.prune()
        first = mixtures(before.main)[0]
        counts: Record = {"experts": self._left(first), "of": first.experts, "top_k": self.top_k or _used(first)}
        counts["dropped"] = [[*each] for each in dropped]
        return counts | study.costs(before, program)

    def _left(self, mixture: Mixture) -> int:
        return mixture.experts - round((self.ratio or 0) * mixture.experts)

    def _is_possible(self, program: Program) -> bool:
        try:
            self.check(program)
        except UsageError:
            return False
        return True

    def _measured_kl(self, program: Program, context: Context) -> float:
        return Study(program, context).remember_json(self, lambda: self.run(program.copy(), context)["kl"])


def _used(mixture: Mixture) -> int:
    return attributes(mixture.choices)["k"]


def _drop(program: Program, mixture: Mixture, dropped: list[int]) -> None:
    graph, choices, kept = mixture.mix.graph, mixture.choices, sorted({*range(mixture.experts)} - {*dropped})
    penalties = torch.zeros(mixture.experts).index_fill(0, torch.tensor(dropped), _DROPPED)
    name = program.store(f"{choices.name}.dropped", FloatWeight(penalties))
    with graph.inserting_before(choices):  # A router may rule experts out itself, by a score of minus infinity.
        scores = graph.call_function(ops.clamp, (operands(choices)[0],), {"low": _LOWEST_SCORE})
        choices.update_arg(0, graph.call_function(ops.bias, (scores,), {"weight": name}))
    for old, new in zip(mixture.stacks, mixture.subset(program, kept, "kept", len(kept)), strict=True):
        old.replace_all_uses_with(new)


def _choose_fewer(mixture: Mixture, k: int, width: dict[fx.Node, int]) -> None:
    """As if the model had been configured so: every value with a run of columns for each choice loses its last runs."""
    used, follows = _used(mixture), {mixture.choices}
    mixture.choices.update_kwarg("k", k)
    for node in sorted(ancestors(operands(mixture.mix), [mixture.choices])):
        if follows.isdisjoint(node.all_input_nodes):
            continue
        follows.add(node)
        if node.target in (ops.sum_runs, ops.composites.softmax) and width[operands(node)[0]] == used:
            node.update_kwarg("size", k)
        elif node.target is ops.rearrange:
            places = source_columns([width[x] for x in operands(node)], **attributes(node))[: width[node] // used * k]
            if len(node.args) > 1 or width[node] % used or not (given := rearrangement(0 * places, places)):
                raise InvalidProgramError(f"'{node.name}' mixes its choices with other columns")
            node.kwargs = given
