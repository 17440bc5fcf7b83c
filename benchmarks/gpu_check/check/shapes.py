"""Llamas of real sizes with random weights, written straight in the IR, so that they need no transformers."""

import re
from dataclasses import dataclass
from typing import Any

import torch

from infopt.ir import MAIN, FloatWeight, Program, QuantizedWeight, Weight, WeightName, ops
from infopt.ir.ports import graph_input, new_graph
from infopt.ir.weights.packing import BLOCK, LINE, TILE

CONTEXT = 4096


@dataclass(frozen=True)
class Shape:
    name: str
    bits: int
    devices: tuple[str, ...]
    layers: int
    width: int
    heads: int
    kv_heads: int
    mlp: int
    vocabulary: int
    long_context: int = 2048


def in_first_layer(name: str) -> str:
    """Every layer has the first one's numbers, so only one layer has to be made up and repacked."""
    return re.sub(r"layers\.\d+", "layers.0", name)


def llama(shape: Shape) -> Program:
    graph, weights, size = new_graph(), dict[str, Weight](), shape.width // shape.heads
    weights["frequencies"] = FloatWeight(1e4 ** -(torch.arange(0, size, 2) / size))

    def call(op: Any, *operands: Any, **attributes: Any) -> Any:
        return graph.call_function(op, operands, attributes)

    def weight(name: str, *sizes: int) -> WeightName:
        weights[name] = weights.get(in_first_layer(name)) or _random(name, sizes, shape.bits)
        return WeightName(name)

    def linear(x: Any, name: str, outputs: int, inputs: int = shape.width) -> Any:
        return call(ops.linear, x, weight=weight(name, outputs, inputs), bias=None)

    def norm(x: Any, name: str) -> Any:
        return call(ops.norm, x, kind="rms", size=shape.width, eps=1e-5, weight=weight(name, shape.width), bias=None)

    def rotary(x: Any) -> Any:
        return call(ops.rotary, x, positions, head_size=size, frequencies=WeightName("frequencies"), amplitude=1.0)

    positions, table = graph_input(graph, "positions"), weight("embedding", shape.vocabulary, shape.width)
    x = call(ops.embedding, graph_input(graph, "ids"), table=table, offset=0)
    heads = {"query": shape.heads, "key": shape.kv_heads, "value": shape.kv_heads}
    given = {"heads": shape.heads, "kv_heads": shape.kv_heads, "scale": size**-0.5, "window": None, "softcap": None}
    for layer in range(shape.layers):
        y = norm(x, f"layers.{layer}.attention_norm")
        query, key, value = (linear(y, f"layers.{layer}.{name}", count * size) for name, count in heads.items())
        y = call(ops.attention, rotary(query), rotary(key), value, positions, layer=layer, cache="float16", **given)
        x = call(ops.add, x, linear(y, f"layers.{layer}.output", shape.width))
        y = norm(x, f"layers.{layer}.mlp_norm")
        gate, up = (linear(y, f"layers.{layer}.{name}", shape.mlp) for name in ("gate", "up"))
        y = call(ops.mul, call(ops.activation, gate, kind="silu"), up)
        x = call(ops.add, x, linear(y, f"layers.{layer}.down", shape.width, shape.mlp))
    hidden = norm(x, "norm")
    graph.output((hidden, linear(hidden, "head", shape.vocabulary)))
    return Program({MAIN: graph}, weights, CONTEXT)


def _random(name: str, sizes: tuple[int, ...], bits: int) -> Weight:
    """A matrix keeps its input's magnitude. The embedding outweighs any one layer, so that errors do not snowball."""
    torch.manual_seed(sum(name.encode()))
    if len(sizes) == 1:
        return FloatWeight(0.5 + torch.rand(sizes))
    tiles, blocks = sizes[0] // TILE, sizes[1] // BLOCK
    codes = torch.randint(256, (tiles, blocks, bits, LINE), dtype=torch.uint8)
    spread = (10 if name == "embedding" else sizes[1] ** -0.5) / (2**bits / 12**0.5)
    return QuantizedWeight(sizes, codes, (spread * torch.randn(tiles, blocks, TILE)).half())
