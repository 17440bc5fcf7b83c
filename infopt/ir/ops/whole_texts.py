"""The ops of encoders. A step holds whole texts, laid end to end, so their tokens meet without any state."""

from typing import Any, Literal, get_args

import torch
from torch import Tensor

from infopt.ir.ops.recurrent import sequences
from infopt.ir.ops.self_attention import require_heads
from infopt.ir.ops.spec import op, require, require_index, same_width
from infopt.ir.weights import FloatWeight, Weight

Pooling = Literal["cls", "lasttoken", "max", "mean", "mean_sqrt_len_tokens", "weightedmean"]
"""By their names in sentence-transformers."""
POOLINGS = get_args(Pooling)


def _attention_width(query: int, key: int, value: int, positions: int, heads: int, kv_heads: int, **given: Any) -> int:
    require_index(positions)
    require_heads(query, key, value, heads, kv_heads)
    require(all((given[side] or 0) >= 0 for side in ("behind", "ahead")), "a token must see itself")
    if bias := given["bias"]:
        fits = isinstance(bias, FloatWeight) and len(bias.shape) == 2 and bias.shape[0] == heads and bias.shape[1] % 2
        require(fits, f"its bias must have {heads} rows of an odd number of floats")
    return query


@op(_attention_width, reads_whole_texts=True)
def encoder_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    positions: Tensor,
    *,
    heads: int,
    kv_heads: int,
    scale: float,
    softcap: float | None,
    behind: int | None,
    ahead: int | None,
    bias: Weight | None,
) -> Tensor:
    """Attention within each text.

    Args:
        behind: A token sees so many of those before it, or all.
        ahead: The same for those after it. It is 0 for a decoder that serves as an encoder.
        bias: What each head adds to a score, by the query's position less the key's. The middle column is for 0, and
            the outer ones also serve all greater distances.
    """
    results = []
    for q, k, v, own in sequences(positions, query, key, value, positions):
        k, v = (x.unflatten(1, (kv_heads, -1)).repeat_interleave(heads // kv_heads, 1) for x in (k, v))
        scores, distances = torch.einsum("thd,shd->hts", q.unflatten(1, (heads, -1)) * scale, k), own[:, None] - own
        if softcap:
            scores = softcap * torch.tanh(scores / softcap)
        if bias:
            reach = bias.shape[1] // 2
            scores = scores + bias.dense()[:, distances.clamp(-reach, reach) + reach]
        is_hidden = distances.clamp(-len(own) if ahead is None else -ahead, behind) != distances
        results.append(torch.einsum("hts,shd->thd", scores.masked_fill(is_hidden, -torch.inf).softmax(-1), v))
    return torch.cat(results).flatten(1)


def _pool_width(x: int, positions: int, pooled: int = 1, *, kind: str) -> int:
    require_index(positions)
    require(kind in POOLINGS, f"there is no pooling '{kind}'")
    require(pooled == 1, "it takes a single column to say which tokens are pooled")
    return same_width(x)


@op(_pool_width, reads_whole_texts=True)
def pool(x: Tensor, positions: Tensor, pooled: Tensor | None = None, *, kind: Pooling) -> Tensor:
    """Gives every token one row for its whole text. `pooled` is 0 for any first tokens that are left out of that."""
    results, is_pooled = [], torch.ones_like(positions) > 0 if pooled is None else pooled[:, 0] > 0
    for rows, own, kept in sequences(positions, x, positions, is_pooled):
        results.append(_pooled(rows[kept], own[kept, None] + 1, kind).expand_as(rows))
    return torch.cat(results)


def _pooled(rows: Tensor, ranks: Tensor, kind: Pooling) -> Tensor:
    match kind:
        case "cls" | "lasttoken":
            return rows[0 if kind == "cls" else -1]
        case "max":
            return rows.amax(0)
        case "weightedmean":
            return (rows * ranks).sum(0) / ranks.sum()
    return rows.sum(0) / len(rows) ** (1 if kind == "mean" else 0.5)
