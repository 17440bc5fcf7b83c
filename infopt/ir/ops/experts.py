"""Routed experts. A token's `choices` are a row of expert numbers, and it has a run of columns for each choice.

So a router, and whatever lies between an expert's matrices, is written in the ordinary ops.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from infopt.ir.ops.spec import op, require, whole_runs
from infopt.ir.weights import FloatWeight, InputMajor, Weight, unstack
from infopt.ir.weights.packing import BLOCK, TILE


def _top_k_width(x: int, k: int, size: int) -> int:
    require(0 < k <= size, f"it cannot choose {k} of {size}")
    return whole_runs(x, size) * k


@op(_top_k_width)
def top_k(x: Tensor, *, k: int, size: int) -> Tensor:
    """In each run of `size` columns, the places of the `k` greatest, in falling order. Ties go to the first."""
    return x.unflatten(1, (-1, size)).argsort(dim=-1, descending=True, stable=True)[..., :k].flatten(1).float()


def _take_width(x: int, places: int, size: int) -> int:
    whole_runs(places, whole_runs(x, size))
    return places


@op(_take_width)
def take(x: Tensor, places: Tensor, *, size: int) -> Tensor:
    """From each run of `size` columns, those that its equal share of `places` names."""
    runs = x.unflatten(1, (-1, size))
    return runs.gather(2, places.long().unflatten(1, (runs.shape[1], -1))).flatten(1)


def _expert_rows_width(choices: int, table: Weight) -> int:
    require(isinstance(table, FloatWeight) and len(table.shape) == 2, "its table must be a matrix of floats")
    return choices * table.shape[1]


@op(_expert_rows_width, share_read=lambda *_, **__: {"table": 0})
def expert_rows(choices: Tensor, *, table: Weight) -> Tensor:
    """Each chosen expert's row of the table, such as its bias. A choice of -1 gives the last row."""
    return table.rows(choices.long()).flatten(1)


def fills_tiles(weight: Weight, experts: int) -> bool:
    """Whether a stack can be quantized: each expert must have whole tiles and blocks."""
    return weight.shape[0] // experts % TILE == 0 == weight.shape[1] % BLOCK


def _expert_linear_width(x: int, choices: int, weight: Weight, experts: int, among: int) -> int:
    is_stack = isinstance(weight, Weight) and len(weight.shape) == 2 and not isinstance(weight.layout, InputMajor)
    require(is_stack and 0 < experts <= among, "its weight must be the WeightName of a stack of experts")
    require(isinstance(weight, FloatWeight) or fills_tiles(weight, experts), "its experts do not fill whole tiles")
    require(x in (weight.shape[1], choices * weight.shape[1]), f"its experts take {weight.shape[1]} columns, not {x}")
    return choices * whole_runs(weight.shape[0], experts)


def _share_chosen(x: int, choices: int, among: int, **_: Any) -> dict[str, float]:
    return {"weight": choices / among}


@op(_expert_linear_width, share_read=_share_chosen)
def expert_linear(x: Tensor, choices: Tensor, *, weight: Weight, experts: int, among: int) -> Tensor:
    """`x` times each chosen expert's matrix. `x` is one input for all of a token's choices, or has a run for each.

    Args:
        weight: The matrices, stacked along their outputs.
        among: How many experts the router chooses among. One that is not in this stack is -1, and gives zeros.
    """
    return by_expert(x, choices, unstack(weight, experts), lambda rows, own: functional.linear(rows, own.dense()))


def by_expert(x: Tensor, choices: Tensor, stack: list[Weight], multiply: Callable[[Tensor, Weight], Tensor]) -> Tensor:
    """`expert_linear`, with one call of `multiply` for each expert that was chosen."""
    (outputs, inputs), ordered = stack[0].shape, choices.long().flatten().sort(stable=True)
    experts, counts = (each.tolist() for each in ordered.values.unique_consecutive(return_counts=True))
    rows = x.reshape(-1, inputs)
    groups = rows[ordered.indices // (choices.numel() // len(rows))].split(counts)
    results = [
        multiply(group, stack[expert]) if expert >= 0 else group.new_zeros(len(group), outputs)
        for expert, group in zip(experts, groups, strict=True)
    ]
    return torch.cat(results)[ordered.indices.argsort()].view(len(x), -1)


@op(lambda x, shares: whole_runs(x, shares))
def mix(x: Tensor, shares: Tensor) -> Tensor:
    """The sum of the runs of `x`, one for each choice, each times its share."""
    return (x.unflatten(1, (shares.shape[1], -1)) * shares[..., None]).sum(1)
