"""Chooses kernels for a graph's nodes."""

import operator
from dataclasses import dataclass, replace
from typing import Any

from torch import fx

from infopt.ir import ops
from infopt.ir.ports import all_outputs
from infopt.ir.program import attributes, weight_names

from ..calls import Call, RowCall, Tensor, Value
from ..fusion import function_of
from ..interface import Interface
from ..kernels import recurrent, row_ops
from ..kernels.functions import Function
from ..kernels.rowwise import Reduce
from ..plan import Address, Column, Region
from . import matmuls, stateful
from .rows import Selector


@dataclass
class Selection:
    calls: list[Call | RowCall]
    top_k: list[Call]
    outputs: list[Tensor]


def select(interface: Interface, graph: fx.Graph) -> Selection:
    return _Walk(interface, graph).run()


class _Walk(Selector):
    def run(self) -> Selection:
        for node in self.graph.nodes:
            if node.op == "placeholder":
                self.values[node] = self.input(str(node.target), self.widths[node])
            elif node.op == "call_function" and node not in self.values:  # Or it is part of a matmul's epilogue.
                self.values[node] = self.node(node, *fx.map_arg(node.args, self.values.__getitem__))
        outputs = [self.whole(self.values[node]) for node in all_outputs(self.graph).values()]
        top_k = list(matmuls.top_k(outputs[1], "k", self.shared.region(Region.TOP)))
        return Selection(self.calls, top_k, [x.tensor for x in outputs])

    def input(self, name: str, width: int) -> Value:
        if name == "states":
            return Value(Tensor(address=Address(Region.STATES), width=width), "tokens", width)
        return Value(self.shared.tokens, "rows" if name == "wanted" else "tokens", 1, int(Column[name.upper()]))

    def node(self, node: fx.Node, *inputs: Any) -> Any:
        given, width, x = attributes(node), self.widths[node], inputs[0]
        if function := function_of(node):
            return self.row(row_ops.Pointwise(width, function), *inputs, *map(self.vector, weight_names(node)))
        match node.target:
            case ops.embedding:
                table, rows = self.shared.matrix([given["table"]]), self.shape(given["table"])[0]
                known = (table.format, table.exponent, rows, given["offset"], given.get("default_row"))
                return self.row(row_ops.Lookup(width, *known), x, *table.tensors)
            case ops.linear:
                return matmuls.linears(self, node, [given["weight"]], [given["bias"]])[0]
            case ops.linears:
                return matmuls.linears(self, node, given["weights"], given["biases"])
            case ops.two_stage_linear:
                return matmuls.two_stage_linear(self, node, x, **given)
            case ops.block_linear:
                return matmuls.block_linear(self, node, **given)
            case ops.expert_linear:
                return matmuls.expert_linear(self, node, inputs[1], given["weight"], given["experts"])
            case ops.attention:
                return stateful.attention(self, node, x, inputs[1], inputs[2], given)
            case ops.causal_conv:
                return stateful.recurrent(
                    self, node, recurrent.Convolution(self.shape(given["weight"])[0] - 1, width), inputs[1:]
                )
            case ops.linear_attention:
                heads, key_heads = given["heads"], given["key_heads"]
                sizes = (inputs[2].width // key_heads, width // heads, heads // key_heads, inputs[4].width // heads)
                return stateful.recurrent(self, node, recurrent.LinearAttention(*sizes), inputs[1:])
            case ops.norm:
                return self.norm(x, **given)
            case ops.add_norm:
                total = self.row(row_ops.Pointwise(x.width, Function("add")), *inputs)
                return total, self.norm(total, **given)
            case ops.rotary:
                return self.rotary(*inputs, **given)
            case ops.rearrange:
                pieces = tuple(ops.Piece(*each) for each in given["pieces"])
                if given["runs"] == len(pieces) == pieces[0].step == 1:  # A slice is read where it lies.
                    whole = inputs[pieces[0].operand]
                    return replace(whole, width=width, start=whole.start + pieces[0].start)
                return self.row(row_ops.Rearrange(width, pieces), *inputs)
            case ops.sum_runs:
                return self.reduce(Reduce(x.width, given["size"], operator.add), x)
            case ops.hadamard:
                return self.row(row_ops.Hadamard(width, given["size"]), x)
            case ops.sparsify:
                return self.row(row_ops.Sparsify(width), *inputs, self.vector(given["thresholds"]))
            case ops.top_k:
                ranks = self.row(row_ops.Ranks(x.width, given["size"]), x)
                return self.row(row_ops.Firsts(width, given["size"], given["k"]), ranks)
            case ops.take:
                return self.row(row_ops.Take(width, given["size"], width * given["size"] // x.width), *inputs)
            case ops.expert_rows:
                picked = row_ops.ExpertRows(width, *self.shape(given["table"]))
                return self.row(picked, x, self.shared.vector(given["table"]))
            case ops.mix:
                return self.row(row_ops.Mix(width, inputs[1].width), *inputs)
            case ops.rows:
                return self.row(row_ops.Gather(x.width, x.tensor.width, x.start, x.tensor.dtype), inputs[1], x.tensor)
            case ops.pick:
                return x[inputs[1]]
        raise AssertionError(f"the verifier let {node.target} through")
