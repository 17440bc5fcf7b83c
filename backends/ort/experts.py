"""Routed experts: as ONNX Runtime's QMoE where that fits, and otherwise in ops that every runtime has."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from onnx_ir import Value
from torch import fx

from infopt.ir import Program, QuantizedWeight, ops, widths
from infopt.ir.ops.columns import source_columns
from infopt.ir.program import attributes, operands
from infopt.ir.weights import unstack

from . import formats
from .fused_ops import INT8_ACTIVATIONS
from .standard_ops import StandardOps
from .writer import CONTRIB, INT64


class Dispatch:
    """Sorts a step's pairs of token and choice by expert. Each expert then has one matmul, which may have no rows."""

    def __init__(self, dialect: StandardOps, choices: Value, k: int, experts: int) -> None:
        self._dialect, self._choices, self._k, self._experts = dialect, choices, k, experts
        op, constant = dialect.writer.op, dialect.writer.constant
        pairs = op("Reshape", op("Cast", choices, to=INT64), constant([-1]))
        self._order = self._argsort(pairs)
        is_chosen = op("Equal", op("Unsqueeze", pairs, constant([1])), constant(list(range(-1, experts))))
        self._counts = op("ReduceSum", op("Cast", is_chosen, to=INT64), constant([0]), keepdims=0)

    @cached_property
    def _inverse(self) -> Value:
        return self._argsort(self._order)

    def _argsort(self, x: Value) -> Value:
        return self._dialect.writer.ops(2, "TopK", x, self._dialect.writer.op("Shape", x), largest=0)[1]

    def linear(self, x: Value, width: int, name: str) -> Value:
        dialect, writer = self._dialect, self._dialect.writer
        op, constant, stack = writer.op, writer.constant, unstack(dialect.program.weights[name], self._experts)
        outputs, inputs = stack[0].shape
        rows = op("Div", self._order, constant([self._k])) if width == inputs else self._order
        ordered = op("Gather", op("Reshape", x, constant([-1, inputs])), rows)
        absent, *groups = writer.ops(1 + len(stack), "Split", ordered, self._counts)
        nothing = op("Concat", op("Shape", absent, end=1), constant([outputs]), axis=0)
        results = [op("Expand", dialect.scalar(0), nothing)]
        for number, (group, weight) in enumerate(zip(groups, stack, strict=True)):
            if isinstance(weight, QuantizedWeight):
                results.append(dialect.integer_linear(group, f"{name}.{number}", [weight], None))
            else:
                results.append(op("Gemm", group, dialect.array(f"{name}.{number}", weight.dense().numpy), transB=1))
        shape = op("Concat", op("Shape", self._choices, end=-1), constant([self._k * outputs]), axis=0)
        return op("Reshape", op("Gather", op("Concat", *results, axis=0), self._inverse), shape)


@dataclass(frozen=True)
class SwigluExperts:
    """The nodes that one QMoE stands for: quantized experts that compute `down(silu(gate) * up)` and nothing else."""

    first: fx.Node
    last: fx.Node
    mix: fx.Node
    inner: frozenset[fx.Node]
    """All but `mix`."""

    @classmethod
    def find(cls, program: Program, graph: fx.Graph) -> Iterator["SwigluExperts"]:
        mixes = graph.find_nodes(op="call_function", target=ops.mix)
        width = widths(program, graph) if mixes else {}
        for mix in mixes:
            last = operands(mix)[0]
            if last.target is not ops.expert_linear or (product := operands(last)[0]).target is not ops.mul:
                continue
            activated, up = operands(product)
            if attributes(activated).get("kind") != "silu":
                continue
            gate, first = operands(activated)[0], operands(up)[0]
            found = cls(first, last, mix, frozenset({first, gate, up, activated, product, last}))
            is_closed = all(user in found.inner or user is mix for node in found.inner for user in node.users)
            if is_closed and found._fits(program) and found._are_halves(gate, up, width):
                yield found

    def _fits(self, program: Program) -> bool:
        if self.first.target is not ops.expert_linear or operands(self.first)[1] is not operands(self.last)[1]:
            return False
        given = program.resolve(self.first)
        first, last = given["weight"], program.resolve(self.last)["weight"]
        is_whole = isinstance(first, QuantizedWeight) and given["experts"] == given["among"]
        return is_whole and first.format == last.format and not any(x.shape[1] % x.group_size for x in (first, last))

    def _are_halves(self, gate: fx.Node, up: fx.Node, width: dict[fx.Node, int]) -> bool:
        halves = torch.arange(width[self.first]).view(width[operands(self.first)[1]], 2, -1).unbind(1)
        return all(
            (node.target, node.args) == (ops.rearrange, (self.first,))
            and torch.equal(source_columns([width[self.first]], **attributes(node)), half.flatten())
            for node, half in zip((gate, up), halves, strict=True)
        )

    def write(self, dialect: StandardOps, x: Value, choices: Value, shares: Value, k: int) -> Value:
        """The op chooses for itself, so it is given scores that leave it no choice."""
        writer, experts = dialect.writer, attributes(self.first)["experts"]
        op, constant, places = writer.op, writer.constant, writer.op("Cast", choices, to=INT64)
        zeros = op("Expand", dialect.scalar(0), op("Concat", op("Shape", x, end=1), constant([experts]), axis=0))
        ones = op("Expand", dialect.scalar(1), op("Shape", places))
        scores, weights = (op("ScatterElements", zeros, places, each, axis=1) for each in (ones, shares))
        stacks = [self._stack(dialect, node, halves) for node, halves in ((self.first, 2), (self.last, 1))]
        form = dialect.program.resolve(self.first)["weight"]
        return op(
            "QMoE",
            *(x, scores, *stacks[0], None, *stacks[1], *[None] * 7, weights),
            domain=CONTRIB,
            k=k,
            activation_type="swiglu",
            activation_alpha=1.0,
            activation_beta=0.0,
            swiglu_fusion=1,
            normalize_routing_weights=0,
            expert_weight_bits=formats.stored_bits(form),
            block_size=form.group_size,
            accuracy_level=INT8_ACTIVATIONS,
        )

    @staticmethod
    def _stack(dialect: StandardOps, node: fx.Node, halves: int) -> tuple[Value, Value]:
        """Codes and scales, with the rows of each expert's halves interleaved."""
        name, experts = attributes(node)["weight"], attributes(node)["experts"]
        weight = dialect.program.resolve(node)["weight"]
        rows = np.arange(weight.shape[0]).reshape(experts, halves, -1).swapaxes(1, 2).reshape(experts, -1)
        codes = dialect.writer.weight(f"{name}.codes", lambda: formats.blocks([weight])[rows].reshape(*rows.shape, -1))
        return codes, dialect.array(f"{name}.scales", lambda: formats.scales([weight])[rows])
