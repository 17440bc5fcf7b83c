"""An output head that reads few of its rows. In a small model, the head is a fifth to a half of what a step reads."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from infopt.ir.ops.matrices import linear
from infopt.ir.ops.spec import SPECS, op, require
from infopt.ir.weights import QuantizedWeight, Tiled, Weight
from infopt.ir.weights.packing import TILE

RESCORED_TILES = 64


def _width(x: int, weight: Weight, screen: Weight) -> int:
    are_tiled = all(isinstance(each, QuantizedWeight) and isinstance(each.layout, Tiled) for each in (weight, screen))
    require(are_tiled and weight.shape == screen.shape, "its weight and its screen must be quantized, and of one shape")
    require(weight.shape[0] >= RESCORED_TILES * TILE, f"it needs {RESCORED_TILES * TILE} outputs or more")
    return SPECS[linear].width(x, weight=weight, bias=None)


def _share_read(x: int, weight: Weight, **_: Any) -> dict[str, float]:
    return {"weight": RESCORED_TILES * TILE / weight.shape[0]}


def _exact(x: Tensor, weight: Weight, **_: Any) -> Tensor:
    """For a backend without the kernel. It reads more, and is closer to the source model."""
    return linear(x, weight=weight, bias=None)


@op(_width, share_read=_share_read, decomposition=_exact)
def two_stage_linear(x: Tensor, *, weight: Weight, screen: Weight) -> Tensor:
    """`x` times `screen`, which is `weight` with fewer bits, except where the result is greatest.

    The outputs are cut into tiles of 16. A token's 64 tiles with the greatest outputs are computed again with `weight`.
    """
    rough = linear(x, weight=screen, bias=None)
    greatest = functional.pad(rough, (0, -rough.shape[1] % TILE), value=-torch.inf).unflatten(1, (-1, TILE)).amax(2)
    chosen = greatest.argsort(dim=1, descending=True, stable=True)[:, :RESCORED_TILES]
    is_chosen = torch.zeros_like(greatest, dtype=torch.bool).scatter_(1, chosen, True)
    return torch.where(is_chosen.repeat_interleave(TILE, 1)[:, : rough.shape[1]], _exact(x, weight), rough)
