"""Ops with a state of fixed size. Like attention, each starts anew wherever positions are not consecutive."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from infopt.ir.ops.spec import op, require, require_index, whole_runs
from infopt.ir.state import RecurrentState
from infopt.ir.weights import FloatWeight, Weight


def sequences(positions: Tensor, *values: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """The rows of the `values`, for each of the sequences that are laid end to end."""
    starts = ((positions.diff() != 1).nonzero().flatten() + 1).tolist()
    return zip(*(x.tensor_split(starts) for x in values), strict=True)


def _conv_width(positions: int, x: int, weight: Weight) -> int:
    require_index(positions)
    fits = isinstance(weight, FloatWeight) and weight.shape[1:] == (x,) and weight.shape[0] > 1
    require(fits, f"its weight must have two or more rows of {x} floats")
    return x


def _conv_state(positions: int, x: int, weight: Weight) -> RecurrentState:
    return RecurrentState((weight.shape[0] - 1) * x, x)


@op(_conv_width, state=_conv_state)
def causal_conv(positions: Tensor, x: Tensor, *, weight: Weight) -> Tensor:
    """A short convolution of each column with its own past. `weight` is `[taps, width]`, the oldest tap first."""
    taps, results = weight.dense(), []
    for (own,) in sequences(positions, x):
        padded = functional.pad(own, (0, 0, len(taps) - 1, 0))
        results.append(sum((tap * padded[age : age + len(own)] for age, tap in enumerate(taps)), own.new_zeros(())))
    return torch.cat(results)


def _linear_attention_width(
    positions: int, query: int, key: int, value: int, decay: int, beta: int | None = None, *, heads: int, key_heads: int
) -> int:
    require_index(positions)
    require(key_heads > 0 and heads % key_heads == 0, f"{heads} heads cannot share {key_heads} key heads equally")
    require(query == key and beta in (None, heads), "its queries, keys or rates do not fit its heads")
    key_columns = heads * whole_runs(key, key_heads)
    require(decay in (heads, key_columns), "it needs a decay for each head, or for each key column")
    return whole_runs(value, heads) * heads


def _linear_attention_state(positions: int, *inputs: int, key_heads: int, **_: Any) -> RecurrentState:
    return RecurrentState(inputs[1] // key_heads * inputs[2], sum(inputs))


@op(_linear_attention_width, state=_linear_attention_state)
def linear_attention(
    positions: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    decay: Tensor,
    beta: Tensor | None = None,
    *,
    heads: int,
    key_heads: int,
) -> Tensor:
    """Each head keeps a matrix from keys to values. A token decays it, writes to it, and reads it with its query.

    Args:
        decay: The logarithm of the factor, for each head or for each of a head's key columns.
        beta: For the delta rule (Yang et al., 2025): a token writes this share of what the matrix gets wrong about its
            value. Without it a token writes the value itself, as in Mamba (Dao and Gu, 2024).
        key_heads: Neighbouring heads share their queries and keys.
    """
    results = []
    for own in sequences(positions, *by_head(query, key, value, decay, beta, heads=heads, key_heads=key_heads)):
        state = value.new_zeros(heads, key.shape[1] // key_heads, value.shape[1] // heads)
        for q, k, v, g, *rate in zip(*own, strict=True):
            state = state * g.exp()[..., None]
            written = rate[0] * (v - (k[:, None] @ state)[:, 0]) if rate else v
            state = state + k[..., None] * written[:, None]
            results.append((q[:, None] @ state).flatten())
    return torch.stack(results)


def by_head(query: Tensor, key: Tensor, *others: Tensor | None, heads: int, key_heads: int) -> list[Tensor]:
    """The operands of `linear_attention` that are given, each as `[tokens, heads, columns]`."""
    shared = [x.unflatten(1, (key_heads, -1)).repeat_interleave(heads // key_heads, 1) for x in (query, key)]
    return shared + [x.unflatten(1, (heads, -1)) for x in others if x is not None]
