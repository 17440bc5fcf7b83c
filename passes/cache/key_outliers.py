"""Keeps a large bias in the keys, as Qwen2's have, from using up the range of a narrow cache.

An int8 key has one scale, so a column that holds 300 leaves no precision for those that hold 1. Two identities help,
both after the rotary embedding. Softmax ignores a vector that is subtracted from every key, unless scores are capped
or have a sink. And a column may be divided in the keys if it is multiplied in the queries (SmoothQuant, Xiao et
al., 2023). A bias that the rotary embedding turns far within the context is beyond both, and its layer gets a wider
cache.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from infopt.calibration.stream import Sequences, Stream, first_tokens
from infopt.errors import UsageError
from infopt.ir import FloatWeight, Program, WeightName, ops
from infopt.ir.program import attributes, operands

_CACHES = ("int8", "float16", "float32")
_TOKENS, _STRETCHES = 1024, 8
"""Calibration tokens are moved to positions all over the context, and the worst stretch of it counts."""
_TOLERANCE = 1.25
"""A layer's scores may be off by this many times what they would be without the bias."""
_HARMLESS = 0.005
"""Or by this much, which changes an attention weight by half a percent."""


@dataclass(frozen=True)
class _Remedy:
    """The cache holds `(key - center) / spread`."""

    center: Tensor
    spread: Tensor


@dataclass(frozen=True)
class _Sample:
    """Queries and keys as attention gets them, with keys of `[tokens, kv_heads, head_size]`."""

    query_power: Tensor
    """The mean square, after attention's scale, of the query columns that meet each key column."""
    keys: Tensor
    unbiased_keys: Tensor

    def error(self, keys: Tensor, cache: str, remedy: _Remedy | None = None) -> float:
        """The root mean square of what rounding adds to a score."""
        stored, spread = ((keys - remedy.center) / remedy.spread, remedy.spread) if remedy else (keys, 1)
        variances = (((_rounded(stored, cache) - stored) * spread).square() * self.query_power).sum(-1).mean(-1)
        return max(float(each.mean()) for each in variances.tensor_split(min(_STRETCHES, len(keys)))) ** 0.5


def narrow_caches(program: Program, cache: str, calibration: Sequences) -> list[int]:
    """Give each layer this type of cache, or the narrowest that its keys allow. Returns the layers that are wider."""
    stream, layers = Stream(program, first_tokens(calibration, _TOKENS)), list(program.nodes(ops.attention))
    chosen = {node: _choose(node, _sample(program, node, stream), cache) for node in layers if _key_bias(node)}
    if any(len(operands(node)[1].users) > 1 for node in chosen):
        raise UsageError("compress-kv cannot narrow a cache that layers share if its keys have a bias.")
    for node in layers:
        own, remedy = chosen.get(node, (cache, None))
        node.update_kwarg("cache", own)
        if remedy:
            _apply(program, node, remedy)
    return [attributes(node)["layer"] for node, (own, _) in chosen.items() if own != cache]


def _choose(attention: fx.Node, sample: _Sample, wanted: str) -> tuple[str, _Remedy | None]:
    """The narrowest cache that will do, and never one wider than the layer had."""
    given = attributes(attention)
    center = torch.zeros_like(sample.keys[0]) if given["softcap"] or given.get("sinks") else sample.keys.mean(0)
    size = (sample.keys - center).square().mean(0).sqrt()
    spread = (size / size.median(-1, keepdim=True).values).nan_to_num(1, posinf=1).clamp(min=1)
    allowed = max(_TOLERANCE * sample.error(sample.unbiased_keys, wanted), _HARMLESS)
    remedies = [_Remedy(center, each) for each in (torch.ones_like(spread), spread.sqrt(), spread)]
    for cache in _CACHES[_CACHES.index(wanted) : _CACHES.index(given["cache"]) + 1]:
        if sample.error(sample.keys, cache) <= allowed:
            return cache, None
        best = min(remedies, key=lambda remedy: sample.error(sample.keys, cache, remedy))
        if sample.error(sample.keys, cache, best) <= allowed:
            return cache, best
    return given["cache"], None


def _unrotated(node: fx.Node) -> fx.Node:
    return operands(node)[0] if node.target is ops.rotary else node


def _key_bias(attention: fx.Node) -> WeightName | None:
    """Of the linear or the norm that makes the keys."""
    return attributes(_unrotated(operands(attention)[1])).get("bias")


def _sample(program: Program, attention: fx.Node, stream: Stream) -> _Sample:
    given, (query, key) = attributes(attention), operands(attention)[:2]
    plain = {node: torch.cat(stream.values(node)).cpu() for node in sorted(map(_unrotated, (query, key)))}
    queries, keys = (plain[_unrotated(node)] for node in (query, key))
    positions = torch.linspace(0, program.max_context - 1, len(keys)).round()

    def placed(node: fx.Node, x: Tensor) -> Tensor:
        turned = ops.rotary(x, positions, **program.resolve(node)) if node.target is ops.rotary else x
        return turned.unflatten(1, (given["kv_heads"], -1))

    bias = program.resolve(_unrotated(key))["bias"].dense()
    unbiased = placed(key, keys - bias.repeat(keys.shape[1] // len(bias)))
    grouped = placed(query, queries * given["scale"]).unflatten(2, (-1, unbiased.shape[-1]))
    return _Sample(grouped.square().mean((0, 2)), placed(key, keys), unbiased)


def _rounded(keys: Tensor, cache: str) -> Tensor:
    if cache != "int8":
        return keys.to(getattr(torch, cache)).float()
    step = keys.abs().amax(-1, keepdim=True).clamp(min=1e-30) / 127
    return (keys / step).round() * step


def _apply(program: Program, attention: fx.Node, remedy: _Remedy) -> None:
    def stored(name: str, vector: Tensor) -> WeightName:
        program.weights[f"{attention.name}.{name}"] = FloatWeight(vector.flatten())
        return WeightName(f"{attention.name}.{name}")

    graph, given, (query, key) = attention.graph, attributes(attention), operands(attention)[:2]
    for_queries = remedy.spread.repeat_interleave(given["heads"] // given["kv_heads"], 0)
    shift = -remedy.center / remedy.spread
    with graph.inserting_before(attention):
        query = graph.call_function(ops.gain, (query,), {"weight": stored("query_gain", for_queries)})
        key = graph.call_function(ops.gain, (key,), {"weight": stored("key_gain", 1 / remedy.spread)})
        # A norm with a gain of zero gives just its bias.
        constant: dict[str, Any] = {
            "weight": stored("zeros", torch.zeros_like(shift)),
            "bias": stored("key_shift", shift),
        }
        offset = graph.call_function(ops.norm, (key,), {"kind": "rms", "size": shift.numel(), "eps": 1.0, **constant})
        attention.args = (query, graph.call_function(ops.add, (key, offset)), *attention.args[2:])
