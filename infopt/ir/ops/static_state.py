"""The op by which the decoder of an encoder-decoder reads what its encoder made."""

from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from infopt.ir.ops.recurrent import sequences
from infopt.ir.ops.spec import op, require, require_index, whole_runs
from infopt.ir.state import StaticState


def _width(query: int, positions: int, static: int, heads: int, first_head: int, all_heads: int, **_: Any) -> int:
    require_index(positions)
    require_index(static)
    whole_runs(query, heads)
    require(0 <= first_head <= all_heads - heads, f"the static state has only {all_heads} heads")
    return query


def _state(query: int, *_: int, heads: int, all_heads: int, cache: str, **__: Any) -> StaticState:
    return StaticState(all_heads, query // heads, cache)


@op(_width, state=_state)
def cross_attention(
    query: Tensor,
    positions: Tensor,
    static: Sequence[Tensor],
    *,
    heads: int,
    first_head: int,
    all_heads: int,
    scale: float,
    cache: Literal["float32", "float16"],
) -> Tensor:
    """Each token attends to all of its sequence's source.

    Args:
        first_head: Where this layer's keys and values start among the static state's, of which there are `all_heads`.
        cache: The least precision in which a backend may keep that state.
    """
    results = []
    for (q,), state in zip(sequences(positions, query), static, strict=True):
        k, v = state.unflatten(1, (2, all_heads, -1))[:, :, first_head : first_head + heads].unbind(1)
        scores = torch.einsum("thd,shd->hts", q.unflatten(1, (heads, -1)) * scale, k)
        results.append(torch.einsum("hts,shd->thd", scores.softmax(-1), v))
    return torch.cat(results).flatten(1)
