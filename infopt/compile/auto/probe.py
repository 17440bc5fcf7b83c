"""A program of random weights, with a few layers of a model's shape in each of several formats, to be timed."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import torch
from torch import fx

from infopt.ir import MAIN, FloatWeight, Program, QuantizedWeight, Weight, WeightName, ops, sublayers, widths
from infopt.ir.ports import graph_input, graph_outputs, new_graph
from infopt.ir.program import attributes, operands
from infopt.ir.weights import Encoding, IntegerEncoding, Tiled, input_major
from infopt.ir.weights.packing import BLOCK

EMPTY = "empty"
"""The graph without layers. The main one has layers with next to no weights."""
DENSITY = 0.6
"""The share of a sparse graph's weights that is read."""
VOCABULARY, CONTEXT = 256, 128

_BYTES = 2**29
"""Of all graphs together, so that each has left the CPU's caches by its next turn."""
_WIDEST, _WIDEST_INNER = 1536, 4096


class WeightFormat(NamedTuple):
    encoding: Encoding
    is_sparse: bool = False


@dataclass(frozen=True)
class Shape:
    layers: int
    width: int
    inner: int
    heads: int
    kv_heads: int
    head_size: int

    @classmethod
    def of(cls, program: Program) -> Self:
        """A large model's is cut down, since wider matrices are read no faster."""
        width, everything = widths(program, program.main), sublayers(program.main)
        inner = max((width[operands(each.matrices[-1])[0]] for each in everything), default=BLOCK)
        hidden = width[graph_outputs(program.main)["hidden"]]
        heads, kv_heads, size = 1, 1, BLOCK
        if attention := next(program.nodes(ops.attention), None):
            heads, kv_heads = (attributes(attention)[name] for name in ("heads", "kv_heads"))
            size = width[attention] // heads
        kept = max(min(kv_heads, kv_heads * _WIDEST // (heads * size)), 1)
        layers = max(len(everything) // 2, 1)
        return cls(layers, min(hidden, _WIDEST), min(inner, _WIDEST_INNER), heads // kv_heads * kept, kept, size)

    @property
    def weights(self) -> int:
        """Of all layers."""
        return self.layers * self.width * (2 * (self.heads + self.kv_heads) * self.head_size + 3 * self.inner)

    def shortened(self, kinds: Sequence[WeightFormat]) -> Self:
        layer_bytes = sum(kind.encoding.bytes_per_weight for kind in kinds) * self.weights / self.layers
        return replace(self, layers=min(self.layers, max(round(_BYTES / layer_bytes), 1)))


def probe(shape: Shape, kinds: Sequence[WeightFormat]) -> Program:
    """Each kind's graph is named by its index."""
    program, narrow = Program({}, {}, CONTEXT), replace(shape, width=BLOCK, inner=BLOCK)
    cache = "float16" if any(isinstance(kind.encoding, IntegerEncoding) for kind in kinds) else "float32"
    graphs = {MAIN: (narrow, kinds[0]), EMPTY: (replace(narrow, layers=0), kinds[0])}
    for name, (sizes, kind) in (graphs | {str(index): (shape, kind) for index, kind in enumerate(kinds)}).items():
        program.graphs[name] = _Builder(program, name, kind).model(sizes, cache)
    return program


class _Builder:
    def __init__(self, program: Program, name: str, kind: WeightFormat) -> None:
        self._weights, self._name, self._kind, self._graph = program.weights, name, kind, new_graph()
        self._matrices: dict[tuple[int, int], Weight] = {}
        self._random = torch.Generator().manual_seed(0)

    def model(self, shape: Shape, cache: str) -> fx.Graph:
        ids, positions = (graph_input(self._graph, name) for name in ("ids", "positions"))
        table = self._store(FloatWeight(torch.randn(VOCABULARY, shape.width, generator=self._random)))
        x, size = self._op(ops.embedding, ids, table=table, offset=0), shape.head_size
        turn = {"head_size": size, "frequencies": self._store(FloatWeight(torch.ones(size // 2))), "amplitude": 1.0}
        heads = {"heads": shape.heads, "kv_heads": shape.kv_heads, "scale": 0.1, "window": None, "softcap": None}
        for layer in range(shape.layers):
            outputs = [count * size for count in (shape.heads, shape.kv_heads, shape.kv_heads)]
            query, key, value = self._linears(self._norm(x, shape.width), shape.width, *outputs)
            query, key = (self._op(ops.rotary, each, positions, **turn) for each in (query, key))
            mixed = self._op(ops.attention, query, key, value, positions, layer=layer, cache=cache, **heads)
            x = self._op(ops.add, x, *self._linears(mixed, outputs[0], shape.width))
            gate, up = self._linears(self._norm(x, shape.width), shape.width, shape.inner, shape.inner)
            inner = self._op(ops.mul, self._op(ops.activation, gate, kind="silu"), up)
            x = self._op(ops.add, x, *self._linears(inner, shape.inner, shape.width))
        hidden, head = self._norm(x, shape.width), self._store(self._matrix(VOCABULARY, shape.width))
        self._graph.output((hidden, self._op(ops.linear, hidden, weight=head, bias=None)))
        return self._graph

    def _op(self, op: Callable[..., Any], *inputs: fx.Node, **given: Any) -> fx.Node:
        return self._graph.call_function(op, inputs, given)

    def _norm(self, x: fx.Node, width: int) -> fx.Node:
        return self._op(ops.norm, x, kind="rms", size=width, eps=1e-5, weight=None, bias=None)

    def _linears(self, x: fx.Node, inputs: int, *outputs: int) -> list[fx.Node]:
        names = [self._store(self._matrix(count, inputs)) for count in outputs]
        if self._kind.is_sparse:
            is_skipped = torch.randperm(inputs, generator=self._random) >= DENSITY * inputs
            thresholds = self._store(FloatWeight(is_skipped * 1e4))
            x = self._op(ops.sparsify, x, graph_input(self._graph, "generated"), thresholds=thresholds)
            self._weights |= input_major({str(name): self._weights[name] for name in names})
        return [self._op(ops.linear, x, weight=name, bias=None) for name in names]

    def _store(self, weight: Weight) -> WeightName:
        name = f"{self._name}.{len(self._weights)}"
        self._weights[name] = weight
        return WeightName(name)

    def _matrix(self, outputs: int, inputs: int) -> Weight:
        """Layers share it here, and the artifact gives each a copy."""
        if (outputs, inputs) not in self._matrices:
            encoding, spread = self._kind.encoding, inputs**-0.5
            if isinstance(encoding, IntegerEncoding):
                code_shape, scale_shape = Tiled.shapes((outputs, inputs), encoding)
                codes = torch.empty(code_shape, dtype=torch.uint8).random_(generator=self._random)
                scales = torch.full(scale_shape, spread / 2**encoding.bits, dtype=torch.float16)
                self._matrices[outputs, inputs] = QuantizedWeight((outputs, inputs), codes, scales)
            else:
                values = spread * torch.randn(outputs, inputs, generator=self._random)
                self._matrices[outputs, inputs] = FloatWeight(values.to(getattr(torch, encoding.dtype)))
        return self._matrices[outputs, inputs]
