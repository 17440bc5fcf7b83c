"""Writes a program as ONNX graphs made directly of ONNX Runtime's fused ops."""

from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from onnx_ir import Value
from torch import fx

from infopt.ir import Program, ops, widths
from infopt.ir.program import attributes, operands

from .attention import Attention
from .plan import Layer, Plan
from .weights import Weights
from .writer import CONTRIB, FLOAT, INT64, Writer

_ACTIVATIONS: dict[str, tuple[str, dict[str, Any]]] = {
    "gelu": ("Gelu", {}),
    "gelu_tanh": ("Gelu", {"approximate": "tanh"}),
    "relu": ("Relu", {}),
    "silu": ("QuickGelu", {"alpha": 1.0, "domain": CONTRIB}),  # x * sigmoid(alpha * x)
    "tanh": ("Tanh", {}),
}
_NORMS = {"rms": "SimplifiedLayerNormalization", "layer": "LayerNormalization"}


def lower(program: Program, folder: Path) -> Plan:
    layers: dict[str, dict[int, Layer]] = {}
    for number, (name, graph) in enumerate(program.graphs.items()):
        lowering = _Lowering(program, graph)
        lowering.run().save(folder / f"{number}.onnx")
        layers[name] = lowering.attention.layers
    return Plan(
        layers={number: layer for each in layers.values() for number, layer in each.items()},
        graph_layers={name: list(each) for name, each in layers.items()},
        windows=sorted({attributes(node)["window"] or 0 for node in program.nodes(ops.attention)}),
    )


class _Lowering:
    def __init__(self, program: Program, graph: fx.Graph) -> None:
        self.graph, self.widths, self.writer = graph, widths(program, graph), Writer()
        self.weights = Weights(program, self.writer)
        self.attention = Attention(program, self.writer, self.weights)
        self.values: dict[fx.Node, Any] = {}
        self.joined: dict[fx.Node, Value] = {}

    def run(self) -> Writer:
        writer = self.writer
        for node in self.graph.nodes:
            if node.op == "call_function":
                self.values[node] = self.node(node, *fx.map_arg(node.args, self.values.__getitem__))
            elif node.target == "states" and node.users:
                self.values[node] = writer.input("states", FLOAT, "tokens", self.widths[node])
            elif node.target == "generated" and node.users:
                self.values[node] = writer.input("generated", FLOAT, "tokens", 1)
            elif node.op == "placeholder" and node.users:
                self.values[node] = writer.input(node.name, INT64, "rows" if node.target == "wanted" else "tokens")
        hidden, logits = (self.values[node] for node in operands(self.graph.output_node()))
        top_logits, top_ids = writer.ops(2, "TopK", logits, writer.input("k", INT64, 1))
        top_ids.type = ir.TensorType(INT64)
        # TopK may pass over a NaN. Zero times the row's sum is NaN unless the whole row is finite.
        poison = writer.op("Mul", writer.op("ReduceSum", logits, writer.constant([1])), writer.constant(0.0))
        results = {"hidden": hidden, "logits": logits, "top_logits": writer.op("Add", top_logits, poison)}
        for name, value in (results | {"top_ids": top_ids}).items():
            writer.output(name, value)
        return writer

    def node(self, node: fx.Node, *inputs: Any) -> Any:
        writer, given, width, x = self.writer, attributes(node), self.widths[node], inputs[0]
        match node.target:
            case ops.embedding:
                index = writer.op("Add", x, writer.constant([given["offset"]])) if given["offset"] else x
                return self.weights.lookup(index, given["table"])
            case ops.linear:
                return self.weights.linear(x, [given["weight"]], [given["bias"]])
            case ops.linears:
                self.joined[node] = self.weights.linear(x, given["weights"], given["biases"])
                return writer.ops(len(width), "Split", self.joined[node], writer.constant(list(width)), axis=1)
            case ops.norm:
                return self.norm(x, width, **given)
            case ops.add_norm:
                return self.add_norm(x, inputs[1], **given)
            case ops.rotary:
                return self.attention.rotary(x, inputs[1], width, **given)
            case ops.attention:
                return self.attention.attend(node, width, self.values, self.joined)
            case ops.activation:
                kind, settings = _ACTIVATIONS[given["kind"]]
                return writer.op(kind, x, **settings)
            case ops.add | ops.mul | ops.rows:
                return writer.op({ops.add: "Add", ops.mul: "Mul", ops.rows: "Gather"}[node.target], *inputs)
            case ops.scale:
                return writer.op("Mul", x, writer.constant(float(given["factor"])))
            case ops.gain:
                return writer.op("Mul", x, self.weights.floats(given["weight"]))
            case ops.hadamard:
                return self.hadamard(x, width, given["size"])
            case ops.sparsify:
                least = writer.op("Mul", self.weights.floats(given["thresholds"]), inputs[1])
                return writer.op("Where", writer.op("Less", writer.op("Abs", x), least), writer.constant(0.0), x)
            case ops.pick:
                return x[inputs[1]]
        raise AssertionError(f"the verifier let {node.target} through")

    def norm(
        self, x: Value, width: int, kind: str, size: int, eps: float, weight: str | None, bias: str | None
    ) -> Value:
        writer = self.writer
        runs = x if size == width else writer.op("Reshape", x, writer.constant([0, -1, size]))
        shift = [self.weights.floats(bias)] if bias else []
        y = writer.op(_NORMS[kind], runs, self.gain(weight, size), *(shift if kind == "layer" else []), epsilon=eps)
        if shift and kind == "rms":
            y = writer.op("Add", y, *shift)
        return y if size == width else writer.op("Flatten", y)

    def add_norm(
        self, x: Value, y: Value, kind: str, size: int, eps: float, weight: str | None, bias: str | None
    ) -> tuple[Value, Value]:
        if bias and kind == "rms":
            total = self.writer.op("Add", x, y)
            return total, self.norm(total, size, kind, size, eps, weight, bias)
        vectors = [self.gain(weight, size), *([self.weights.floats(bias)] if bias else [])]
        normed, *statistics, total = self.writer.ops(
            4, f"Skip{_NORMS[kind]}", x, y, *vectors, domain=CONTRIB, epsilon=eps
        )
        for unwanted in statistics:
            unwanted.name = ""  # An output with a name is allocated and filled.
        return total, normed

    def hadamard(self, x: Value, width: int, size: int) -> Value:
        writer = self.writer
        matrix = writer.weight(f"hadamard.{size}", FLOAT, (size, size), ops.hadamard(torch.eye(size), size=size).numpy)
        runs = writer.op("Reshape", x, writer.constant([-1, size]))
        return writer.op("Reshape", writer.op("MatMul", runs, matrix), writer.constant([-1, width]))

    def gain(self, name: str | None, size: int) -> Value:
        if name:
            return self.weights.floats(name)
        return self.writer.weight(f"ones.{size}", FLOAT, (size,), lambda: np.ones(size, np.float32))
