"""The matrix products on which calibration and training spend their time, by the fastest route that this CPU has."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from infopt.ir import FloatWeight, Weight

_MOST_COPIED = 2**26
"""oneDNN makes its own copy of a weight, which for a large head would be the peak of a compile's memory."""


def product(x: Tensor, weight: Tensor) -> Tensor:
    """`x @ weight.T` in float32. On AMD's CPUs, oneDNN does it up to twice as fast as the MKL that torch would pick."""
    if x.is_cpu and weight.numel() <= _MOST_COPIED and x.numel() and torch.backends.mkldnn.is_available():
        return functional.linear(x.to_mkldnn(), weight).to_dense()
    return functional.linear(x, weight)


class FrugalProduct(torch.autograd.Function):
    """With a gradient. It widens its weight again on the way back, rather than keep the whole model in float32.

    Gradients are noisy anyway, so a bfloat16 weight is not widened at all where the CPU multiplies that type itself.
    """

    @staticmethod
    def forward(state: Any, x: Tensor, weight: Weight) -> Tensor:
        state.weight, matrix = weight, _matrix(weight, x.device)
        return product(x, matrix) if matrix.dtype == x.dtype else functional.linear(x.to(matrix.dtype), matrix).float()

    @staticmethod
    def backward(state: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        matrix = _matrix(state.weight, gradients[0].device)
        return (gradients[0].to(matrix.dtype) @ matrix).float(), None


def _matrix(weight: Weight, device: torch.device) -> Tensor:
    if not isinstance(weight, FloatWeight):
        return weight.dense().to(device)
    native = device.type == "cpu" and torch.cpu.get_capabilities().get("avx512_bf16", False)
    return weight.tensor if native and weight.dtype == "bfloat16" else weight.tensor.to(device).float()
