"""The ops that read a matrix."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from infopt.ir.ops.spec import op, require, require_index, require_vector, whole_runs
from infopt.ir.weights import FloatWeight, InputMajor, Weight


def _matrix(weight: Weight) -> tuple[int, ...]:
    require(isinstance(weight, Weight) and len(weight.shape) == 2, "its weight must be the WeightName of a matrix")
    return weight.shape


def _embedding_width(index: int, table: Weight, default_row: int | None = None, **_: Any) -> int:
    require_index(index)
    rows, width = _matrix(table)
    require(not isinstance(table.layout, InputMajor), "its table is stored input-major")
    require(0 <= (default_row or 0) < rows, f"its table has no row {default_row}")
    return width


@op(_embedding_width, share_read=lambda *_, **__: {"table": 0})
def embedding(index: Tensor, *, table: Weight, offset: int, default_row: int | None = None) -> Tensor:
    """If there is a `default_row`, it serves every index past the table's end."""
    row = index + offset
    return table.rows(row if default_row is None else torch.where(row < table.shape[0], row, default_row))


def _linear_width(x: int, weight: Weight, bias: Weight | None) -> int:
    outputs, inputs = _matrix(weight)
    require(inputs == x, f"its weight takes {inputs} columns but is given {x}")
    require_vector(bias, outputs)
    return outputs


@op(_linear_width)
def linear(x: Tensor, *, weight: Weight, bias: Weight | None) -> Tensor:
    return functional.linear(x, weight.dense(), bias.dense() if bias else None)


def _linears_width(x: int, weights: tuple[Weight, ...], biases: tuple[Weight | None, ...]) -> tuple[int, ...]:
    require(len({weight.format for weight in weights}) == 1, "its weights differ in format")
    sheets = {weight.layout.sheet for weight in weights if isinstance(weight.layout, InputMajor)}
    require(len(sheets) <= 1, "its weights lie in different sheets")
    return tuple(_linear_width(x, *pair) for pair in zip(weights, biases, strict=True))


@op(_linears_width, is_fused=True)
def linears(x: Tensor, *, weights: tuple[Weight, ...], biases: tuple[Weight | None, ...]) -> tuple[Tensor, ...]:
    """Several linears of one format that read one value."""
    return tuple(linear(x, weight=weight, bias=bias) for weight, bias in zip(weights, biases, strict=True))


def _block_width(x: int, weight: Weight) -> int:
    require(isinstance(weight, FloatWeight) and len(weight.shape) == 3, "its weight must be a stack of float matrices")
    blocks, inputs, outputs = weight.shape
    require(whole_runs(x, inputs) == blocks, f"its weight takes {blocks * inputs} columns but is given {x}")
    return blocks * outputs


@op(_block_width)
def block_linear(x: Tensor, *, weight: Weight) -> Tensor:
    """Each head's columns times that head's own matrix. `weight` is `[heads, inputs, outputs]`."""
    return torch.einsum("thi,hio->tho", x.unflatten(1, weight.shape[:2]), weight.dense()).flatten(1)
