"""Rounding to the nearest level, which needs no data."""

import torch
from torch import Tensor
from torch.nn import functional

from infopt.ir.weights.packing import TILE
from infopt.ir.weights.weight import FloatWeight, QuantizedWeight

_CHUNK_ELEMENTS = 2**19
"""Rows are widened a few at a time, so that the work stays in the CPU's cache and memory stays flat."""


def round_to_nearest(weight: FloatWeight, bits: int, group_size: int) -> QuantizedWeight:
    rows = max(1, _CHUNK_ELEMENTS // weight.shape[1] // TILE) * TILE
    return QuantizedWeight.stack([_round_rows(chunk, bits, group_size) for chunk in weight.tensor.split(rows)])


def _round_rows(rows: Tensor, bits: int, group_size: int) -> QuantizedWeight:
    groups = functional.pad(rows.contiguous().float(), (0, -rows.shape[1] % group_size)).unflatten(1, (-1, group_size))
    scales = extreme_scales(groups, bits).half().float()
    levels = to_levels(groups, scales, bits).to(torch.int8).flatten(1)[:, : rows.shape[1]]
    return QuantizedWeight.from_levels(levels, scales[..., 0], bits, group_size)


def extreme_scales(groups: Tensor, bits: int) -> Tensor:
    """Levels run one further below zero than above. A signed scale gives that level to the largest weight."""
    least, greatest = groups.amin(-1, keepdim=True), groups.amax(-1, keepdim=True)
    return torch.where(greatest > -least, greatest, least) / -(2 ** (bits - 1))


def to_levels(values: Tensor, scales: Tensor, bits: int) -> Tensor:
    inverse = torch.where(scales == 0, 0, 1 / scales)
    return (values * inverse).round_().clamp_(-(2 ** (bits - 1)), 2 ** (bits - 1) - 1)
