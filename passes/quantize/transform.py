"""Changes the basis of a group's input so that its weights, and the input itself, round with less error.

`x @ W.T` equals `hadamard(x * gain) @ hadamard(W / gain).T`, since the Hadamard transform is orthogonal. The gain moves
precision to the channels that carry most energy (AWQ, Lin et al., 2023). The transform then spreads each block's
outliers evenly over it (QuIP#, Tseng et al., 2024; QuaRot, Ashkboos et al., 2024).
"""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor, fx

from infopt.ir import WeightName, ops
from infopt.ir.program import operands

from .moments import Hessian, damped_cholesky

_BLOCK = 64
_GAIN_LIMIT = 16.0
"""Bounds the gain of channels that the calibration data hardly uses, which other text may."""


@dataclass(frozen=True)
class Transform:
    gain: Tensor
    is_sparse: bool
    """Mixing would fill in an input's zeros, so a sparse one gets the gain alone."""

    @classmethod
    def fit(cls, hessian: Hessian, weight_energy: Tensor, is_sparse: bool, seed: int) -> "Transform":
        """The fourth root balances the two energies. Random signs keep a block's common offset from piling up."""
        input_energy = torch.cat([_unexplained_energy(block) for block in hessian.blocks])
        weights, inputs = (x + 1e-4 * x.median() + 1e-30 for x in (weight_energy, input_energy))
        gain = (weights.log() - inputs.log()) / 4
        gain = (gain - gain.median()).exp().clamp(1 / _GAIN_LIMIT**2, _GAIN_LIMIT)
        signs = torch.randint(2, gain.shape, generator=torch.Generator().manual_seed(seed)) * 2 - 1
        return cls(gain * signs.to(gain.device), is_sparse)

    @property
    def size(self) -> int:
        return 1 if self.is_sparse else math.gcd(len(self.gain), _BLOCK)

    def of_weights(self, matrix: Tensor) -> Tensor:
        return ops.hadamard(matrix / self.gain, size=self.size)

    def of_hessian(self, hessian: Hessian) -> Hessian:
        def moved(block: Tensor, gain: Tensor) -> Tensor:
            return ops.hadamard(ops.hadamard(block * gain, size=self.size).T * gain, size=self.size)

        return replace(hessian, blocks=list(map(moved, hessian.blocks, self.gain.split(hessian.sizes))))

    def insert_before(self, linears: list[fx.Node], gain: WeightName) -> None:
        """Make a group read its transformed input."""
        source, graph = operands(linears[0])[0], linears[0].graph
        with graph.inserting_before(linears[0]):
            moved = graph.call_function(ops.gain, (source,), {"weight": gain})
            if self.size > 1:
                moved = graph.call_function(ops.hadamard, (moved,), {"size": self.size})
        for linear in linears:
            linear.replace_input_with(source, moved)

    def undo_after(self, lookup: fx.Node, gain: WeightName) -> None:
        """Bring the rows of a transformed table back to the model's own basis."""
        readers, graph = list(lookup.users), lookup.graph
        with graph.inserting_before(lookup.next):
            turned = graph.call_function(ops.hadamard, (lookup,), {"size": self.size})
            restored = graph.call_function(ops.gain, (turned,), {"weight": gain})
        for reader in readers:
            reader.replace_input_with(lookup, restored)


def _unexplained_energy(hessian: Tensor) -> Tensor:
    """Of each channel, what the others do not predict. Error feedback cancels a weight's error in the rest."""
    energy = hessian.diagonal()
    energy = energy + energy[energy > 0].median().nan_to_num() / 2 + 1e-20  # After a ReLU, most may never have fired.
    correlations = hessian * energy.rsqrt() * energy.rsqrt()[:, None]
    return energy / torch.cholesky_inverse(damped_cholesky(correlations, 0.03)).diagonal()
