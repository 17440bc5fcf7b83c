"""A low-rank update for each linear of the sublayers, in units that let one learning rate suit them all."""

from typing import Any

import torch
from torch import Tensor, fx, nn

from infopt.calibration.stream import Stream, first_tokens
from infopt.calibration.study import Study
from infopt.ir import Program, ops, sublayers

from ..pruning.surgery import store, stored

_RANK = 16
_RATES = {"down": 0.025, "up": 0.0025}
_SAMPLE_TOKENS = 1024


class _Update(nn.Module):
    input_scales: Tensor
    output_scale: Tensor

    def __init__(self, x: Tensor, y: Tensor, generator: torch.Generator) -> None:
        """`x` and `y` are a sample of what the linear reads and writes."""
        super().__init__()
        energy = x.square().mean(0)
        energy += energy.median() + 0.01 * energy.mean() + 1e-20  # Inputs that are small here may not be elsewhere.
        self.register_buffer("input_scales", (len(energy) * energy).rsqrt())
        self.register_buffer("output_scale", (y.square().mean(0).median() / _RANK).sqrt())
        self.down = nn.Parameter(torch.randn(x.shape[1], _RANK, generator=generator).to(x.device))
        self.up = nn.Parameter(y.new_zeros(_RANK, y.shape[1]))

    def factors(self) -> tuple[Tensor, Tensor]:
        return self.input_scales[:, None] * self.down, self.output_scale * self.up


class Updates(nn.ModuleDict):
    def __init__(self, program: Program, study: Study) -> None:
        super().__init__()
        self._program, generator = program, torch.Generator().manual_seed(study.context.seed)
        matrices = (node for sublayer in sublayers(program.main) for node in sublayer.matrices)
        self._linears = {node: f"at_{node.name}" for node in matrices if node.target is ops.linear}

        def sample(node: fx.Node, operands: list[Tensor], result: Tensor) -> Tensor:
            if node in self._linears:  # A first token is an attention sink, and far larger than the rest.
                later = stream.positions[0] > 0 if stream.positions[0].any() else slice(None)
                self[self._linears[node]] = _Update(operands[0][later], result[later], generator)
            return result

        stream = Stream(program, first_tokens(study.text, _SAMPLE_TOKENS), sample)
        stream.values(max(self._linears))

    def parameter_groups(self) -> list[dict[str, Any]]:
        """Each with its `peak` learning rate."""
        return [{"params": [getattr(x, name) for x in self.values()], "peak": rate} for name, rate in _RATES.items()]

    def tap(self, node: fx.Node, operands: list[Tensor], result: Tensor) -> Tensor:
        if node not in self._linears:
            return result
        down, up = self._update(node).factors()
        return result.addmm(operands[0] @ down, up)

    def merge(self) -> None:
        for node in self._linears:
            down, up = self._update(node).factors()
            store(self._program, node, "weight", stored(self._program, node, "weight").float() + (down @ up).T.cpu())

    def _update(self, node: fx.Node) -> _Update:
        update = self[self._linears[node]]
        assert isinstance(update, _Update)
        return update
