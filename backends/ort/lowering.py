"""Walks a fused graph and writes its nodes as ONNX."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import onnx_ir as ir
from onnx_ir import Value
from torch import fx

from infopt.ir import Program, ops, widths
from infopt.ir.ports import graph_outputs
from infopt.ir.program import attributes, operands

from .experts import Dispatch, SwigluExperts
from .plan import NATIVE_OPS
from .standard_ops import StandardOps
from .writer import FLOAT, INT64, Writer

FLOAT_INPUTS = ("states", "generated", "is_long", "adapter", "pooled", "frames")
_ONNX_OPS = NATIVE_OPS | {name: name.title() for name in ("add", "div", "exp", "log", "mul", "sigmoid", "sqrt", "sub")}


class Lowering(ABC):
    """A subclass decides what the graph takes and gives, and how it reaches its state."""

    fuses_experts = False

    def __init__(self, program: Program, graph: fx.Graph, writer: Writer, dialect: StandardOps) -> None:
        self.program, self.graph, self.writer, self.dialect = program, graph, writer, dialect
        self.widths = widths(program, graph)
        self.hidden_size, self.logits_size = (self.widths[node] for node in graph_outputs(graph).values())
        self.joined: dict[fx.Node, Value] = {}
        """The results of each fused linear side by side, before they are split."""
        self._values: dict[fx.Node, Any] = {}
        self._types: dict[fx.Node, ir.DataType] = {}
        """Of the values that are floats."""
        self._casts: dict[fx.Node, Value] = {}
        self._dispatches: dict[fx.Node, Dispatch] = {}
        self._fused = {each.mix: each for each in SwigluExperts.find(program, graph)} if self.fuses_experts else {}

    @abstractmethod
    def input(self, node: fx.Node) -> Value:
        """A placeholder's value: float32 rows for the `FLOAT_INPUTS`, and otherwise int64."""

    @abstractmethod
    def attention(self, node: fx.Node) -> Value: ...

    def recurrent(self, node: fx.Node) -> Value:
        raise AssertionError("only the main graph has recurrent layers")

    def cross_attention(self, node: fx.Node) -> Value:
        raise AssertionError("only the decoder of an encoder-decoder has a source")

    def whole_texts(self, node: fx.Node) -> Value:
        raise AssertionError("only an encoder reads whole texts")

    def rows(self, x: Value, wanted: Value) -> Value:
        return self.writer.op("Gather", x, wanted)

    def dialect_of(self, node: fx.Node) -> StandardOps:
        """Operands of another type than its own are cast."""
        return self.dialect

    def results(self) -> list[Value]:
        """Write every node, and return the last hidden states and the logits in float32."""
        inner = {node for each in self._fused.values() for node in each.inner}
        for node in (node for node in self.graph.nodes if node not in inner):
            if node.op == "placeholder" and node.users and node.target != "static":
                self._values[node] = self.input(node)
                self._types |= {node: FLOAT} if node.target in FLOAT_INPUTS else {}
            elif node.target is ops.pick:
                self._values[node] = ops.pick(*fx.map_arg(node.args, self._values.__getitem__))
                self._types[node] = self._types[operands(node)[0]]
            elif node.op == "call_function":
                self._values[node] = self._call(node)
                self._types[node] = self.dialect_of(node).dtype
        return [self.read(node, FLOAT) for node in graph_outputs(self.graph).values()]

    def read(self, node: fx.Node, dtype: ir.DataType) -> Value:
        if self._types.get(node, dtype) == dtype:
            return self._values[node]
        if node not in self._casts:
            self._casts[node] = self.writer.op("Cast", self._values[node], to=dtype)
        return self._casts[node]

    def by_distance(self, table: str, distances: Value) -> Value:
        """An attention's bias for each of the `distances`, with a new first axis for the heads."""
        bounds = map(self.writer.constant, (0, self.program.weights[table].shape[1] - 1))
        return self.writer.op("Gather", self.dialect.floats(table), self.writer.op("Clip", distances, *bounds), axis=1)

    def _call(self, node: fx.Node) -> Value | Sequence[Value]:
        if fused := self._fused.get(node):
            x, choices, shares = (self.read(each, FLOAT) for each in (*operands(fused.first), operands(node)[1]))
            return fused.write(self.dialect, x, choices, shares, self.widths[operands(fused.first)[1]])
        if node.target is ops.cross_attention:
            return self.cross_attention(node)
        if ops.spec_of(node).state:
            return self.attention(node) if node.target is ops.attention else self.recurrent(node)
        return self.whole_texts(node) if ops.spec_of(node).reads_whole_texts else self._node(node)

    def _node(self, node: fx.Node) -> Value | Sequence[Value]:
        writer, dialect, given, width = self.writer, self.dialect_of(node), attributes(node), self.widths[node]
        x, *others = (self.read(operand, dialect.dtype) for operand in operands(node))
        match node.target:
            case ops.embedding:
                index = writer.op("Add", x, writer.constant([given["offset"]])) if given["offset"] else x
                return dialect.lookup(index, given["table"], given.get("default_row"))
            case ops.linear:
                return dialect.linear(x, [given["weight"]], [given["bias"]])
            case ops.linears:
                self.joined[node] = dialect.linear(x, given["weights"], given["biases"])
                return dialect.split(self.joined[node], width)
            case ops.two_stage_linear:
                return dialect.two_stage_linear(x, **given)
            case ops.norm:
                return dialect.norm(x, width, **given)
            case ops.add_norm:
                return dialect.add_norm(x, others[0], **given)
            case ops.rotary:
                return dialect.rotary(x, others[0], width, **given)
            case ops.activation:
                return dialect.activation(x, **given)
            case op if (name := getattr(op, "__name__", "")) in _ONNX_OPS:
                return writer.op(_ONNX_OPS[name], x, *others)
            case ops.scale | ops.shift:
                return writer.op("Mul" if node.target is ops.scale else "Add", x, dialect.scalar(*given.values()))
            case ops.gain | ops.bias:
                return writer.op("Mul" if node.target is ops.gain else "Add", x, dialect.floats(given["weight"]))
            case ops.clamp:
                bounds = (given.get("low"), given.get("high"))
                return writer.op("Clip", x, *(None if bound is None else dialect.scalar(bound) for bound in bounds))
            case ops.select:
                return writer.op("Where", writer.op("Greater", x, dialect.scalar(0)), *others)
            case ops.rearrange:
                return dialect.rearrange([x, *others], [self.widths[each] for each in operands(node)], **given)
            case ops.sum_runs:
                return writer.op("ReduceSum", dialect.runs(x, given["size"]), writer.constant([-1]), keepdims=0)
            case ops.block_linear:
                return dialect.block_linear(x, given["weight"])
            case ops.top_k:
                return dialect.top_k(x, **given)
            case ops.take:
                return dialect.take(x, others[0], self.widths[operands(node)[0]] // given["size"])
            case ops.expert_rows:
                return dialect.flat(writer.op("Gather", dialect.floats(given["table"]), writer.op("Cast", x, to=INT64)))
            case ops.expert_linear:
                source, choices = operands(node)
                if choices not in self._dispatches:
                    self._dispatches[choices] = Dispatch(dialect, others[0], self.widths[choices], given["experts"])
                return self._dispatches[choices].linear(x, self.widths[source], given["weight"])
            case ops.mix:
                shares = writer.op("Unsqueeze", others[0], writer.constant([-2]))
                return dialect.flat(writer.op("MatMul", shares, dialect.runs(x, width)))
            case ops.hadamard:
                return dialect.hadamard(x, **given)
            case ops.sparsify:
                return dialect.sparsify(x, others[0], **given)
            case ops.rows:
                return self.rows(x, others[0])
        raise AssertionError(f"the verifier let {node.target} through")
