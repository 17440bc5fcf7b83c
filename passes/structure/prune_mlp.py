"""MLPs hold most of a model's weights, and a neuron that goes takes a row or a column out of each of their matrices.

Layers differ in what they can spare, so each gets its own width (FLAP, An et al., 2024).
"""

from torch import Tensor, fx

from infopt.calibration.context import Record
from infopt.ir import Program, Sublayer
from infopt.ir.weights.packing import BLOCK, STRIP

from .pruning.narrowing import Narrowing
from .pruning.surgery import inner_value, keep_outputs, stored

_WIDTHS = 16
"""About how many a layer chooses from. Layers of one width share their kernels."""


class PruneMlp(Narrowing):
    """Remove the MLP neurons that matter least, leaving widths that are whole blocks of the kernels."""

    name = "prune-mlp"
    rank = -1
    kind, parts = "mlp", "neurons"

    def count(self, program: Program, sublayer: Sublayer) -> int:
        return stored(program, sublayer.linears[-1], "weight").shape[1]

    def ways(self, sublayer: Sublayer, harms: Tensor) -> list[Tensor]:
        ranked = harms.argsort(descending=True, stable=True)
        step = len(ranked) // _WIDTHS // STRIP * STRIP or BLOCK
        return [ranked[:width].sort().values for width in (*range(step, len(ranked), step), len(ranked))]

    def made_by(self, sublayer: Sublayer) -> list[fx.Node]:
        return [inner_value(sublayer)]

    def cut(self, program: Program, sublayer: Sublayer, kept: Tensor) -> None:
        keep_outputs(program, inner_value(sublayer), kept, self.count(program, sublayer))

    def shapes(self, program: Program, targets: list[Sublayer]) -> Record:
        return {"widths": [self.count(program, each) for each in targets]}
