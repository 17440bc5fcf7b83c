"""Primitives that move or sum a row's columns, and those that choose rows and results."""

import itertools
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from infopt.ir.ops.spec import SPECS, OpSpec, op, require, require_index, whole_runs

_MOST_PIECES = 64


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


def rearrangement(which: Tensor, places: Tensor) -> dict[str, Any] | None:
    """The attributes of `rearrange` with the fewest pieces, given each column's operand and its place there."""
    found: list[tuple[int, tuple[Piece, ...]]] = []
    for runs in (runs for runs in range(1, len(places) + 1) if len(places) % runs == 0):
        by_run, sources = places.view(runs, -1), which.view(runs, -1)
        strides = by_run[min(1, runs - 1)] - by_run[0]
        repeats = (by_run.diff(dim=0) == strides).all() and (sources == sources[0]).all()
        if repeats and (pieces := _pieces(sources[0], by_run[0], strides)):
            found.append((runs, pieces))
    if not found:
        return None
    runs, pieces = min(found, key=lambda each: len(each[1]))
    return {"runs": runs, "pieces": pieces}


def _pieces(which: Tensor, places: Tensor, strides: Tensor) -> tuple[Piece, ...] | None:
    pieces, at = list[Piece](), 0
    while at < len(places) and len(pieces) < _MOST_PIECES:
        step = int(places[at + 1] - places[at]) if at + 1 < len(places) else 1
        goes_on = (places[at:].diff() == step) & (which[at + 1 :] == which[at]) & (strides[at + 1 :] == strides[at])
        length = 1 + int(goes_on.cumprod(0).sum())
        pieces.append(Piece(int(which[at]), int(places[at]), length, step if length > 1 else 1, int(strides[at])))
        at += length
    return tuple(pieces) if at == len(places) else None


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
