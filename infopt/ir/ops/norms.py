"""RMS norm and layer norm."""

from typing import Any, Literal

import torch
from torch import Tensor

from infopt.ir.ops.spec import op, require, require_vector, same_width, whole_runs
from infopt.ir.weights import Weight


def _norm_width(x: int, kind: str, size: int, eps: float, weight: Weight | None, bias: Weight | None) -> int:
    require(kind in ("rms", "layer"), f"there is no norm '{kind}'")
    whole_runs(x, size)
    require_vector(weight, size)
    require_vector(bias, size)
    return x


@op(_norm_width, is_by_column=True)
def norm(
    x: Tensor, *, kind: Literal["rms", "layer"], size: int, eps: float, weight: Weight | None, bias: Weight | None
) -> Tensor:
    """Normalize each run of `size` columns, which is the whole row or one head."""
    y = x.unflatten(1, (-1, size))
    if kind == "layer":
        y = y - y.mean(-1, keepdim=True)
    y = y * torch.rsqrt(y.square().mean(-1, keepdim=True) + eps)
    if weight:
        y = y * weight.dense()
    if bias:
        y = y + bias.dense()
    return y.flatten(1)


@op(lambda x, y, **given: (_norm_width(same_width(x, y), **given),) * 2, is_fused=True)
def add_norm(x: Tensor, y: Tensor, **attributes: Any) -> tuple[Tensor, Tensor]:
    """A sum and its norm, with the attributes of `norm`."""
    total = x + y
    return total, norm(total, **attributes)
