"""Causal attention, and the rotary embedding that tells it of positions."""

from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from infopt.ir.ops.columns import Piece, rearrange
from infopt.ir.ops.matrices import embedding
from infopt.ir.ops.pointwise import gain
from infopt.ir.ops.sparse_attention import skipped_keys, tokens_read
from infopt.ir.ops.spec import Symbol, op, require, require_index, require_vector
from infopt.ir.signature import Window
from infopt.ir.state import KVCache
from infopt.ir.weights import FloatWeight, Weight


def _rotary_width(x: int, positions: int, head_size: int, frequencies: Weight, amplitude: float) -> int:
    require_index(positions)
    require(x % head_size == 0, f"{x} columns are not whole heads of {head_size}")
    require(2 * frequencies.shape[0] <= head_size, "it turns more columns than a head has")
    return x


@op(_rotary_width, is_by_column=True)
def rotary(x: Tensor, positions: Tensor, *, head_size: int, frequencies: Weight, amplitude: float) -> Tensor:
    """With `n` frequencies, turn columns `i` and `n + i` of each head together. Columns past `2n` pass through."""
    angles = positions[:, None, None].float() * frequencies.dense()
    cos, sin = angles.cos() * amplitude, angles.sin() * amplitude
    pairs = angles.shape[-1]
    low, high, rest = x.unflatten(1, (-1, head_size)).split([pairs, pairs, head_size - 2 * pairs], -1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin, rest], -1).flatten(1)


def require_heads(query: int, key: int, value: int, heads: int, kv_heads: int) -> None:
    require(kv_heads > 0 and heads % kv_heads == 0, f"{heads} heads cannot share {kv_heads} key-value heads equally")
    fits = heads > 0 and query % heads == 0 and key == value == query // heads * kv_heads
    require(fits, f"widths {query}, {key} and {value} do not give {heads} and {kv_heads} heads of one size")


def _attention_width(query: int, key: int, value: int, positions: int, heads: int, kv_heads: int, **given: Any) -> int:
    require_index(positions)
    require_heads(query, key, value, heads, kv_heads)
    require(not (given["window"] and given.get("chunk")), "it has both a window and chunks")
    require(len(given.get("slopes") or range(heads)) == heads, f"it needs a slope for each of {heads} heads")
    require(not (given.get("slopes") and given["softcap"]), "it has both slopes and a soft cap")
    require_vector(given.get("sinks"), heads)
    if bias := given.get("bias"):
        fits = isinstance(bias, FloatWeight) and len(bias.shape) == 2 and bias.shape[0] == heads
        require(fits, f"its bias must have {heads} rows of floats")
        require(
            not any(map(given.get, ("slopes", "pages", "softcap"))), "it has a bias and slopes, pages or a soft cap"
        )
    if given.get("pages") is not None:
        require(not any(map(given.get, ("window", "chunk", "slopes"))), "it has pages and a window, chunks or slopes")
        fits = given["pages"] > 0 and 0 < (given.get("columns") or 0) <= query // heads
        require(fits and given.get("spread"), f"it needs 1 or more pages, 1 to {query // heads} columns, and a spread")
        require_vector(given["spread"], key)
    return query


def _kv_cache(query: int, key: int, *_: int, layer: int, kv_heads: int, cache: str, **__: Any) -> KVCache:
    return KVCache(layer, kv_heads, key // kv_heads, cache)


def _slopes_as_columns(
    query: Symbol, key: Symbol, value: Symbol, positions: Symbol, slopes: Sequence[float] | None = None, **given: Any
) -> Symbol | None:
    """ALiBi's bias is a dot product, of four more columns in each query and key. So no kernel has to know of it.

    A position is split into two digits, which a float16 cache holds exactly. Each digit of the key's is cancelled by
    the query's before the next term is added, which keeps the sum as precise far into a sequence as at its start.
    """
    if not slopes:
        return None
    heads, kv_heads, size = given["heads"], given["kv_heads"], query.width // given["heads"]
    every = torch.arange(float(positions.max_context))
    high, low, one = every // 256, every % 256, torch.ones_like(every)
    table = torch.stack([16 * one, -16 * high, one, -low, 16 * high, 16 * one, low, one], 1)
    digits = embedding(positions, table=query.store("alibi.digits", FloatWeight(table)), offset=0)
    factors = query.store("alibi.slopes", FloatWeight(torch.tensor(slopes).repeat_interleave(4) / given["scale"]))
    sloped = gain(rearrange(digits, runs=heads, pieces=(Piece(0, 0, 4),)), weight=factors)
    own = Piece(1, 0, size, stride=size)
    result = attention(
        rearrange(sloped, query, runs=heads, pieces=(Piece(0, 0, 4, stride=4), own)),
        *(rearrange(digits, x, runs=kv_heads, pieces=(Piece(0, 4, 4), own)) for x in (key, value)),
        positions,
        **given | {"cache": "float32" if given["cache"] == "float32" else "float16"},
    )
    return rearrange(result, runs=heads, pieces=(Piece(0, 4, size, stride=size + 4),))


@op(_attention_width, state=_kv_cache, decomposition=_slopes_as_columns)
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    positions: Tensor,
    *,
    layer: int,
    heads: int,
    kv_heads: int,
    scale: float,
    window: int | None,
    softcap: float | None,
    cache: Literal["float32", "float16", "int8"],
    chunk: int | None = None,
    slopes: Sequence[float] | None = None,
    sinks: Weight | None = None,
    pages: int | None = None,
    columns: int | None = None,
    spread: Weight | None = None,
    bias: Weight | None = None,
) -> Tensor:
    """Causal attention within each run of consecutive positions, so that sequences can be laid end to end.

    Args:
        layer: Names its cache. Nodes that give the same number share one, within a graph or between graphs.
        cache: The least precision in which a backend may keep keys and values.
        window: A token sees so many of the latest positions, its own included.
        chunk: A token sees the positions of its own chunk, and chunks have this length.
        slopes: ALiBi. Each head's scores fall by its slope for each position that a key lies back.
        sinks: For each head, one more score, which takes its share of the softmax and adds no value.
        pages: Makes it sparse: of its older pages of keys, a token reads only so many. `sparse_attention` says which,
            from so many `columns` of the keys and the `spread` of each.
        bias: What each head adds to a score, by how far back the key lies. The last column also serves all further.
    """
    starts, reach = (positions.diff() != 1).nonzero().flatten() + 1, Window.of(window, chunk)
    by_head, results = (kv_heads, heads // kv_heads, 1, 1), []
    for tokens in torch.arange(len(positions), device=positions.device).tensor_split(starts.tolist()):
        q = query[tokens].unflatten(1, (kv_heads, heads // kv_heads, -1))
        k, v = (x[tokens].unflatten(1, (kv_heads, -1)) for x in (key, value))
        scores, own = torch.einsum("thgd,shd->hgts", q * scale, k), positions[tokens]
        if softcap:
            scores = softcap * torch.tanh(scores / softcap)
        if slopes:
            scores = scores - scores.new_tensor(slopes).view(by_head) * (own[:, None] - own)
        if bias:
            distances = (own[:, None] - own).clamp(0, bias.shape[1] - 1)
            scores = scores + bias.dense()[:, distances].view_as(scores)
        scores = scores.masked_fill((own > own[:, None]) | (own < reach.first_seen(own[:, None])), -torch.inf)
        if pages and columns and spread and len(tokens) > tokens_read(pages):
            is_skipped = skipped_keys(q * scale, k, spread.dense().view(kv_heads, -1), pages, columns)
            scores = scores.masked_fill(is_skipped, -torch.inf)
        if sinks:
            scores = torch.cat([scores, sinks.dense().view(by_head).expand(-1, -1, len(tokens), 1)], -1)
        results.append(torch.einsum("hgts,shd->thgd", scores.softmax(-1)[..., : len(tokens)], v))
    return torch.cat(results).flatten(1)
