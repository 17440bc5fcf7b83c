"""The calls that have been chosen for a graph so far, and the row ops that all kinds of node need."""

import operator
from typing import Any

from torch import fx

from infopt.ir import ops, widths
from infopt.ir.program import operands

from ..calls import Call, RowCall, Tensor, Value
from ..interface import Interface
from ..kernels import row_ops
from ..kernels.formats import Output
from ..kernels.functions import Function, square
from ..kernels.rowwise import Reduce, RowOp
from ..plan import Count


class Selector:
    def __init__(self, interface: Interface, graph: fx.Graph) -> None:
        self.shared, self.graph, self.widths = interface, graph, widths(interface.program, graph)
        self.calls: list[Call | RowCall] = []
        self.values: dict[fx.Node, Any] = {}
        self.made: dict[tuple, Any] = {}
        """What several nodes may need, such as a value in float16."""
        self.written: set[int] = set()
        """The layers whose new entries are in the cache."""

    def shape(self, name: str) -> tuple[int, ...]:
        return self.shared.program.weights[name].shape

    def row(self, op: RowOp, first: Value, *rest: Value | Tensor, width: int = 0) -> Value:
        result = Value(Tensor.rows(width or op.width), first.count, width or op.width)
        self.calls.append(RowCall(op, first.count, result.tensor, (first, *rest)))
        return result

    def reduce(self, op: Reduce, x: Value) -> Value:
        return self.row(op, x, width=op.width // op.size)

    def vector(self, name: str) -> Value:
        return Value(tensor := self.shared.vector(name), "tokens", tensor.width)

    def whole(self, x: Value) -> Value:
        """In a tensor that has no other columns."""
        return x if x.width == x.tensor.width else self.row(row_ops.Rearrange(x.width, (ops.Piece(0, 0, x.width),)), x)

    def norm(self, x: Value, kind: str, size: int, eps: float, weight: str | None, bias: str | None) -> Value:
        if kind == "layer":
            x = self.row(row_ops.Centre(x.width, size), x, self.reduce(Reduce(x.width, size, operator.add), x))
        squares = self.reduce(Reduce(x.width, size, operator.add, square), x)
        vectors = {Function(op): self.vector(name) for op, name in (("gain", weight), ("bias", bias)) if name}
        return self.row(row_ops.Normalize(x.width, size, eps, tuple(vectors)), x, squares, *vectors.values())

    def rotary(self, x: Value, positions: Value, head_size: int, frequencies: str, amplitude: float) -> Value:
        waves = self.waves(positions, frequencies, amplitude)
        return self.row(row_ops.Rotary(x.width, head_size, waves.width // 2), x, waves)

    def waves(self, positions: Value, frequencies: str, amplitude: float) -> Value:
        vector = self.vector(frequencies)
        if (key := (frequencies, amplitude)) not in self.made:
            self.made[key] = self.row(row_ops.Waves(2 * vector.width, amplitude), positions, vector)
        return self.made[key]

    def halves(self, reader: fx.Node, runs: int = 1) -> Value:
        """A node's first operand in float16, with a row for each of its runs. The value's width is a run's."""
        source = operands(reader)[0]
        if (x := self.values[source]).output.is_half:
            return x
        if (source, runs) not in self.made:
            size, output = x.width // runs, Output(True, self.shared.exponent(source))
            self.made[source, runs] = made = Value(Tensor.halves(runs, size), x.count, size, output=output)
            self.calls.append(RowCall(row_ops.ToHalves(x.width, size, output), x.count, None, (x, made.tensor)))
        return self.made[source, runs]

    def result(self, node: fx.Node, count: Count, width: int) -> Value:
        """For a kernel that can write float16, as it does if only matmuls read it."""
        if all(user.target in (ops.linear, ops.linears) for user in node.users):
            return Value(Tensor.halves(1, width), count, width, output=Output(True, self.shared.exponent(node)))
        return Value(Tensor.rows(width), count, width)
