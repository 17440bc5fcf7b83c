"""Primitives that work on each number alone. A backend fuses them with their neighbours."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from infopt.ir.ops.spec import op, require, require_index, require_vector, same_width
from infopt.ir.weights import Weight

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "relu": functional.relu,
    "silu": functional.silu,
    "tanh": torch.tanh,
}

_pointwise = partial(op, same_width, is_by_column=True)


def _activation_width(x: int, kind: str) -> int:
    require(kind in ACTIVATIONS, f"there is no activation '{kind}'")
    return same_width(x)


@op(_activation_width, is_by_column=True)
def activation(x: Tensor, *, kind: str) -> Tensor:
    return ACTIVATIONS[kind](x)


@_pointwise(aten="exp")
def exp(x: Tensor) -> Tensor:
    return x.exp()


@_pointwise(aten="log")
def log(x: Tensor) -> Tensor:
    return x.log()


@_pointwise(aten="sqrt")
def sqrt(x: Tensor) -> Tensor:
    return x.sqrt()


@_pointwise(aten="sigmoid")
def sigmoid(x: Tensor) -> Tensor:
    return x.sigmoid()


@_pointwise(aten="clamp")
def clamp(x: Tensor, *, low: float | None = None, high: float | None = None) -> Tensor:
    return x.clamp(low, high)


@_pointwise()
def scale(x: Tensor, *, factor: float) -> Tensor:
    return x * factor


@_pointwise()
def shift(x: Tensor, *, amount: float) -> Tensor:
    return x + amount


@_pointwise()
def add(x: Tensor, y: Tensor) -> Tensor:
    return x + y


@_pointwise()
def sub(x: Tensor, y: Tensor) -> Tensor:
    return x - y


@_pointwise()
def mul(x: Tensor, y: Tensor) -> Tensor:
    return x * y


@_pointwise()
def div(x: Tensor, y: Tensor) -> Tensor:
    return x / y


@_pointwise()
def select(test: Tensor, if_positive: Tensor, otherwise: Tensor) -> Tensor:
    return torch.where(test > 0, if_positive, otherwise)


# With a number for each column


def _vector_width(x: int, weight: Weight) -> int:
    require_vector(weight, x)
    return x


@op(_vector_width)
def gain(x: Tensor, *, weight: Weight) -> Tensor:
    return x * weight.dense()


@op(_vector_width)
def bias(x: Tensor, *, weight: Weight) -> Tensor:
    return x + weight.dense()


def _sparsify_width(x: int, generated: int, thresholds: Weight) -> int:
    require_index(generated)
    return _vector_width(x, thresholds)


@op(_sparsify_width)
def sparsify(x: Tensor, generated: Tensor, *, thresholds: Weight) -> Tensor:
    """Zero the values of generated tokens that are smaller than their column's threshold. A prompt's are all kept."""
    return x.masked_fill((x.abs() < thresholds.dense()) & generated[:, None], 0)
