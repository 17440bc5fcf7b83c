"""Primitives that move or sum a row's columns, and those that choose rows and results."""

import itertools
import operator
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from infopt.ir.ops.spec import SPECS, OpSpec, op, require, require_index, whole_runs


class Piece(NamedTuple):
    """In run `r` of the result, `length` columns of an operand: `start + r * stride + i * step` for each `i`."""

    operand: int
    start: int
    length: int
    step: int = 1
    stride: int = 0


def source_columns(widths: Sequence[int], runs: int, pieces: Sequence[Sequence[int]]) -> Tensor:
    """For each column of `rearrange`'s result, where it lies in the operands laid side by side."""
    firsts, run = [*itertools.accumulate(widths, initial=0)], torch.arange(runs)[:, None]
    parts = [firsts[x] + start + run * stride + torch.arange(n) * step for x, start, n, step, stride in pieces]
    return torch.cat(parts, 1).flatten()


def _rearranged_width(*widths: int, runs: int, pieces: Sequence[Sequence[int]]) -> int:
    require(runs > 0 and pieces, "it gives no columns")
    for x, start, length, step, stride in pieces:
        corners = [start + along + across for along in (0, (length - 1) * step) for across in (0, (runs - 1) * stride)]
        fits = 0 <= x < len(widths) and length > 0 and 0 <= min(corners) <= max(corners) < widths[x]
        require(fits, f"a piece lies outside operand {x}")
    return runs * sum(length for _, _, length, _, _ in pieces)


@op(_rearranged_width)
def rearrange(*values: Tensor, runs: int, pieces: Sequence[Sequence[int]]) -> Tensor:
    """Any slice, concatenation, permutation or broadcast of columns: `runs` runs, each made of the same `Piece`s."""
    return torch.cat(values, 1)[:, source_columns([x.shape[1] for x in values], runs, pieces)]


@op(lambda x, size: whole_runs(x, size))
def sum_runs(x: Tensor, *, size: int) -> Tensor:
    """The sum of each run of `size` columns."""
    return x.unflatten(1, (-1, size)).sum(-1)


def _hadamard_width(x: int, size: int) -> int:
    require(size.bit_count() == 1, f"{size} is not a power of two")
    return whole_runs(x, size) * size


@op(_hadamard_width)
def hadamard(x: Tensor, *, size: int) -> Tensor:
    """The orthogonal Walsh-Hadamard transform of each run of `size` columns. It is its own inverse."""
    matrix = torch.ones(1, 1)
    while len(matrix) < size:
        matrix = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]), matrix)
    return (x.reshape(-1, size) @ (matrix / size**0.5).to(x.device)).view(x.shape)


def _rows_width(x: int, wanted: int) -> int:
    require_index(wanted)
    return x


@op(_rows_width, is_fused=True)
def rows(x: Tensor, wanted: Tensor) -> Tensor:
    return x[wanted]


def _picked_width(results: tuple[int, ...], index: int) -> int:
    require(isinstance(results, tuple) and index < len(results), f"its operand has no result {index}")
    return results[index]


pick = operator.getitem
"""One result of an op that has several."""
SPECS[pick] = OpSpec(_picked_width, is_fused=True)
