"""The course that `prune-heads` and `prune-mlp` share: rank the parts, share out the removals, cut and repair."""

import math
from abc import abstractmethod
from typing import ClassVar, Literal

import torch
from pydantic import Field
from torch import Tensor, fx

from infopt.calibration.context import Context, Record
from infopt.calibration.study import Study
from infopt.compile.pipeline.base import Choice, Limits, Pass, Stage
from infopt.errors import NumericalError, UsageError
from infopt.ir import Program, Sublayer, ops, sublayers
from infopt.ir.outline import Change, Role
from infopt.ir.residual import left_alone

from . import forecast
from .importance import estimate
from .quota import cheapest, reachable
from .repair import counterparts, repair
from .surgery import inner_value, keep_inputs, require_cuttable, sources, stored


class Narrowing(Pass):
    """A part is a head or a neuron: a run of the columns that a sublayer's last linear reads."""

    stage, takes_encoders = Stage.STRUCTURE, True
    kind: ClassVar[Role]
    parts: ClassVar[str]

    ratio: float = Field(default=0.1, gt=0, lt=1)
    """The share to remove, by count, over all layers."""
    select: Literal["effect", "magnitude"] = "effect"
    """effect removes what changes the predictions least. magnitude removes the smallest weights."""
    repair: bool = True
    """Fit the last linear of each sublayer to make up for what is gone."""

    @abstractmethod
    def count(self, program: Program, sublayer: Sublayer) -> int:
        """Of its parts."""

    @abstractmethod
    def ways(self, sublayer: Sublayer, harms: Tensor) -> list[Tensor]:
        """For each shape that the sublayer may take, its own included, the parts that are best kept, in order.

        `harms` has each part's sensitivity. The argument keeps the name that it was released with.
        """

    @abstractmethod
    def made_by(self, sublayer: Sublayer) -> list[fx.Node]:
        """The values that lose columns: first the one that has a run for each part."""

    @abstractmethod
    def cut(self, program: Program, sublayer: Sublayer, kept: Tensor) -> None:
        """Compute only these parts."""

    @abstractmethod
    def shapes(self, program: Program, targets: list[Sublayer]) -> Record:
        """What is left, for the record."""

    def check(self, program: Program) -> None:
        total, possible = self._removals(program)
        wanted = round(self.ratio * total)
        if not possible or not possible[0] / 2 < wanted <= possible[-1]:
            remedy = f"It can remove {possible[0]:,} to {possible[-1]:,}." if possible else "No layer has any to spare."
            raise UsageError(
                f"The pass '{self.name}' cannot meet ratio={self.ratio:g}, which is {wanted:,} of the model's "
                f"{total:,} {self.parts}. {remedy}"
            )

    def caveat(self, program: Program) -> str | None:
        return left_alone(program.main, self.name, "recurrent" if self.kind == "attn" else "experts")

    def foresee(self, program: Program) -> Change:
        """The cache is taken to stay, since that shrinks only where a whole group of heads goes."""
        targets = self._targets(program)
        own = sum(matrix.numel() for each in targets for matrix in self._own_matrices(program, each))
        share = own / sum(forecast.weight_count(program, each) for each in targets)
        return Change(kept={self.kind: 1 - self.ratio * share}, calibrates=True)

    @classmethod
    def choices(cls, program: Program, context: Context, limits: Limits) -> list[Choice]:
        if not limits.kl:
            return []
        (total, possible), found = cls()._removals(program), []
        if not possible:
            raise UsageError(f"No layer has {cls.parts} to spare.")
        sensitivities = [
            torch.tensor(x.parts)
            for each, x in forecast.sensitivities(program, context).items()
            if each.kind == cls.kind
        ]
        for removals in sorted({min(possible, key=lambda n: abs(n - ratio * total)) for ratio in forecast.RATIOS}):
            step = cls(ratio=math.floor(1e4 * removals / total) / 1e4)
            chosen = step._kept(program, sensitivities, removals)
            kl = sum(float(own.index_fill(0, kept, 0).sum()) for own, kept in zip(sensitivities, chosen, strict=True))
            found.append(Choice(step, kl, step.foresee(program)))
        return found

    def run(self, program: Program, context: Context) -> Record:
        (total, possible), targets = self._removals(program), self._targets(program)
        removals = min(possible, key=lambda count: abs(count - self.ratio * total), default=0)
        study, before = Study(program, context), program.copy()
        sensitivities = self._effects(program, study) if self.select == "effect" else self._magnitudes(program)
        chosen = self._kept(program, sensitivities, removals)
        for sublayer, own, kept in zip(targets, sensitivities, chosen, strict=True):
            if len(kept) < len(own):
                size = self._size(program, sublayer)
                self.cut(program, sublayer, kept)
                keep_inputs(program, sublayer.linears[-1], kept, size)
        if self.repair:
            repair(program, before, counterparts(program, before), study, [kept.tolist() for kept in chosen])
        counts: Record = {"removed": removals, "of": total}
        return counts | self.shapes(program, targets) | study.costs(before, program)

    def _kept(self, program: Program, sensitivities: list[Tensor], removals: int) -> list[Tensor]:
        """The parts of each sublayer that are best left."""
        if not torch.cat(sensitivities).isfinite().all():
            raise NumericalError(f"The importance of some {self.parts} is not finite.")
        ways = [self.ways(*pair) for pair in zip(self._targets(program), sensitivities, strict=True)]
        options = [
            [(len(own) - len(kept), float(own.index_fill(0, kept, 0).sum())) for kept in each]
            for own, each in zip(sensitivities, ways, strict=True)
        ]
        return [each[way] for each, way in zip(ways, cheapest(options, removals), strict=True)]

    def _own_matrices(self, program: Program, sublayer: Sublayer) -> list[Tensor]:
        """Those that have rows for each part: going in, and coming out."""
        readers = [node for node in sources(self.made_by(sublayer)[0]) if node.target is ops.linear]
        return [
            *(stored(program, node, "weight") for node in readers),
            stored(program, sublayer.linears[-1], "weight").T,
        ]

    def _targets(self, program: Program) -> list[Sublayer]:
        if not (found := [each for each in sublayers(program.main) if each.kind == self.kind]):
            others = (
                "It does not apply to recurrent layers." if self.kind == "attn" else "For experts, use prune-experts."
            )
            cause = f"no {self.parts} of its kind. {others}" if self.caveat(program) else f"no {self.parts} left."
            raise UsageError(f"The pass '{self.name}' has nothing to do: the model has {cause}")
        return found

    def _removals(self, program: Program) -> tuple[int, list[int]]:
        """How many parts there are, and the numbers of them that can be removed."""
        allowed, total = [], 0
        for sublayer in self._targets(program):
            for value in self.made_by(sublayer):
                require_cuttable(value)
            total += (count := self.count(program, sublayer))
            allowed.append({count - len(kept) for kept in self.ways(sublayer, torch.zeros(count))})
        return total, reachable(allowed)[1:]

    def _size(self, program: Program, sublayer: Sublayer) -> int:
        return stored(program, sublayer.linears[-1], "weight").shape[1] // self.count(program, sublayer)

    def _effects(self, program: Program, study: Study) -> list[Tensor]:
        def compute() -> list[list[float]]:
            sizes = {inner_value(each): self._size(program, each) for each in self._targets(program)}
            return [each.sensitivities.tolist() for each in estimate(program, sizes, self.repair, study).values()]

        return list(map(torch.tensor, study.remember_json((self.name, self.repair), compute)))

    def _magnitudes(self, program: Program) -> list[Tensor]:
        """The energy of each part's own weights, going in and coming out."""
        found = []
        for sublayer in self._targets(program):
            energies = torch.stack(
                [each.float().square().sum(1) for each in self._own_matrices(program, sublayer)]
            ).sum(0)
            found.append(energies.view(self.count(program, sublayer), -1).sum(1))
        return found
