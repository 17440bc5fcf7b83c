"""A source model whose matrices are integers. Each has a parameter that takes no memory, and only stands for it."""

from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor, nn

from infopt.ir import QuantizedWeight

_ATTRIBUTE = "infopt_encoded"


@dataclass(frozen=True)
class Encoded:
    weight: QuantizedWeight
    """Experts are stacked along its outputs."""
    shape: tuple[int, ...]
    """Of the parameter, before any transposition."""
    is_transposed: bool = False
    """In its last two axes."""

    @classmethod
    def of(cls, parameter: Tensor) -> Self | None:
        return getattr(parameter, _ATTRIBUTE, None)

    def parameter(self) -> nn.Parameter:
        parameter = nn.Parameter(self._oriented(torch.zeros(()).expand(self.shape)), requires_grad=False)
        setattr(parameter, _ATTRIBUTE, self)
        return parameter

    def decode(self) -> Tensor:
        return self._oriented(self.weight.dense().reshape(self.shape))

    def _oriented(self, tensor: Tensor) -> Tensor:
        return tensor.mT if self.is_transposed else tensor


class Decode(nn.Module):
    """A parametrization that gives the real values, except to a trace."""

    def __init__(self, encoded: Encoded) -> None:
        super().__init__()
        self._encoded = encoded

    def forward(self, stand_in: Tensor) -> Any:
        return stand_in if torch.compiler.is_exporting() else self._encoded.decode()
