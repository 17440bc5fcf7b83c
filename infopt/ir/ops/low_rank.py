"""What LoRA adds to a linear's result, where each token has its own adapter (S-LoRA, Sheng et al., 2024)."""

from typing import Any

import torch
from torch import Tensor

from infopt.ir.ops.experts import expert_rows
from infopt.ir.ops.matrices import block_linear, linear
from infopt.ir.ops.pointwise import add, mul
from infopt.ir.ops.spec import Symbol, op, require
from infopt.ir.weights import FloatWeight, Weight


def _width(y: int, x: int, adapter: int, down: Weight, up: Weight, ranks: tuple[int, ...]) -> int:
    require(adapter == 1, "its adapters must be one column")
    fits = down.shape == (sum(ranks), x) and up.shape[-2:] == (sum(ranks), y)
    require(fits, f"its factors do not take {x} columns to {y} by ranks of {ranks}")
    return y


def _masks(ranks: tuple[int, ...]) -> Tensor:
    """For no adapter and then for each, 1 at its own rows of the factors."""
    owners = torch.arange(1, len(ranks) + 1).repeat_interleave(torch.tensor(ranks))
    return (torch.arange(len(ranks) + 1)[:, None] == owners).float()


def _through_all(y: Symbol, x: Symbol, adapter: Symbol, *, down: Any, up: Any, ranks: tuple[int, ...]) -> Symbol:
    """Every token goes through all the adapters' factors, and a mask keeps those of its own."""
    own = expert_rows(adapter, table=y.store("adapter.masks", FloatWeight(_masks(ranks))))
    return add(y, block_linear(mul(linear(x, weight=down, bias=None), own), weight=up))


@op(_width, is_fused=True, decomposition=_through_all)
def low_rank(y: Tensor, x: Tensor, adapter: Tensor, *, down: Weight, up: Weight, ranks: tuple[int, ...]) -> Tensor:
    """`y + x @ down.T @ up`, over the rows of the two factors that belong to each token's adapter.

    Args:
        adapter: Numbered from 1. 0 is none.
        up: In floats it has a first axis of one, as `block_linear` wants. Integers need a backend's own kernel.
        ranks: How many rows each adapter has, in order.
    """
    return y + (x @ down.dense().T * _masks(ranks)[adapter[:, 0].long()]) @ up.dense().flatten(0, -2)
