"""An output head that reads few of its rows. In a small model, the head is a fifth to a half of what a step reads."""

from typing import Any

from torch import Tensor

from infopt.ir.ops.matrices import linear
from infopt.ir.ops.spec import SPECS, op, require
from infopt.ir.weights import QuantizedWeight, Tiled, Weight
from infopt.ir.weights.packing import TILE

RESCORED = 64


def _width(x: int, weight: Weight, screen: Weight) -> int:
    are_tiled = all(isinstance(each, QuantizedWeight) and isinstance(each.layout, Tiled) for each in (weight, screen))
    require(are_tiled and weight.shape == screen.shape, "its weight and its screen must be quantized, and of one shape")
    require(weight.shape[0] >= RESCORED, f"it needs {RESCORED} outputs or more")
    return SPECS[linear].width(x, weight=weight, bias=None)


def _share_read(x: int, weight: Weight, **_: Any) -> dict[str, float]:
    return {"weight": min(RESCORED * TILE / weight.shape[0], 1)}  # A row is read with its whole tile.


def _exact(x: Tensor, weight: Weight, **_: Any) -> Tensor:
    """For a backend without the kernel. It reads more, and is closer to the source model."""
    return linear(x, weight=weight, bias=None)


@op(_width, share_read=_share_read, decomposition=_exact)
def two_stage_linear(x: Tensor, *, weight: Weight, screen: Weight) -> Tensor:
    """`x` times `screen`, which is `weight` with fewer bits. A token's 64 greatest outputs are then made exact."""
    rough = linear(x, weight=screen, bias=None)
    chosen = rough.argsort(dim=1, descending=True, stable=True)[:, :RESCORED]
    return rough.scatter(1, chosen, _exact(x, weight).gather(1, chosen))
