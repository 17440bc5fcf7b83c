"""Changes the basis of a group's input so that its weights, and the input itself, round with less error.

`x @ W.T` equals `hadamard(x * gain) @ hadamard(W / gain).T`, since the Hadamard transform is orthogonal. The gain moves
precision to the channels that carry most energy (AWQ, Lin et al., 2023). The transform then spreads each block's
outliers evenly over it (QuIP#, Tseng et al., 2024; QuaRot, Ashkboos et al., 2024).
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, fx

from infopt.ir import FloatWeight, Program, WeightName, ops
from infopt.ir.program import attributes, operands

_BLOCK = 64
_GAIN_LIMIT = 16.0
"""Bounds the gain of channels that the calibration data hardly uses, which other text may."""


@dataclass(frozen=True)
class Transform:
    name: WeightName
    gain: Tensor
    size: int

    @classmethod
    def fit(cls, name: str, input_energy: Tensor, weight_energy: Tensor, generator: torch.Generator) -> "Transform":
        """The fourth root balances the two energies. Random signs keep a block's common offset from piling up."""
        weights, inputs = (energy + 1e-4 * energy.median() + 1e-30 for energy in (weight_energy, input_energy))
        gain = (weights.log() - inputs.log()) / 4
        gain = (gain - gain.median()).exp().clamp(1 / _GAIN_LIMIT**2, _GAIN_LIMIT)
        signs = torch.randint(2, gain.shape, generator=generator) * 2 - 1
        return cls(WeightName(f"{name}.gain"), gain * signs, math.gcd(len(gain), _BLOCK))

    def of_weights(self, matrix: Tensor) -> Tensor:
        return ops.hadamard(matrix / self.gain, size=self.size)

    def of_inputs(self, x: Tensor) -> Tensor:
        return ops.hadamard(x * self.gain, size=self.size)

    def of_hessian(self, hessian: Tensor) -> Tensor:
        return self.of_inputs(self.of_inputs(hessian).T)

    def insert_before(self, linears: list[fx.Node], program: Program) -> None:
        """Make a group read its transformed input. A norm that feeds only this group takes the gain for free."""
        (source,), graph = operands(linears[0]), linears[0].graph
        with graph.inserting_before(linears[0]):
            scaled = source if self._fold_into_norm(source, linears, program) else self._gain(source, program)
            turned = graph.call_function(ops.hadamard, (scaled,), {"size": self.size})
        for linear in linears:
            linear.replace_input_with(source, turned)

    def undo_after(self, lookup: fx.Node, program: Program) -> None:
        """Bring the rows of a transformed table back to the model's own basis."""
        readers = list(lookup.users)
        with lookup.graph.inserting_before(lookup.next):
            restored = self._gain(lookup.graph.call_function(ops.hadamard, (lookup,), {"size": self.size}), program)
        for reader in readers:
            reader.replace_input_with(lookup, restored)

    def _gain(self, x: fx.Node, program: Program) -> fx.Node:
        program.weights[self.name] = FloatWeight(self.gain)
        return x.graph.call_function(ops.gain, (x,), {"weight": self.name})

    def _fold_into_norm(self, norm: fx.Node, linears: list[fx.Node], program: Program) -> bool:
        given = attributes(norm)
        if norm.target is not ops.norm or set(norm.users) != set(linears) or given["size"] != len(self.gain):
            return False
        for slot, vector in program.resolve(norm).items():
            if slot == "weight" or (slot == "bias" and vector):
                name = WeightName(f"{given[slot] or self.name}.scaled")
                program.weights[name] = FloatWeight(self.gain * (vector.dense() if vector else 1))
                norm.update_kwarg(slot, name)
        return True
