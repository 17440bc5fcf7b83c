"""Rewrites an exported graph over the IR's ops, working back from the logits so that dead code is never seen.

The IR has no reshapes. Each exported tensor is instead held as a view: an IR value, and a tensor of the exported
shape that says which element of that value lies where. Reshapes, transposes and slices are applied to that index
alone, and an op that computes something checks that the index has the arrangement it needs.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx
from torch.export import ExportedProgram

from infopt.capture.export import TOKENS
from infopt.capture.patterns import Rotary, match_gelu_tanh, match_rms_norm, match_rotary
from infopt.capture.terms import Term, terms
from infopt.errors import UnsupportedModelError
from infopt.ir import MAIN, FloatWeight, Program, WeightName, ops
from infopt.ir.program import attributes, graph_input, new_graph, operands

_LAYOUT_OPS = {
    *("view", "_unsafe_view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "expand"),
    *("transpose", "permute", "slice", "select", "narrow", "split", "split_with_sizes", "chunk", "unbind", "getitem"),
}
_WEIGHTED_OPS = {"linear", "addmm", "attention"}


class _RefusedError(Exception):
    """Says what about the term being rewritten has no canonical form."""


@dataclass(frozen=True)
class _View:
    node: fx.Node
    width: int
    index: Any
    """`token * width + column` for each element; a list of such tensors after a split."""


def canonicalize(exported: ExportedProgram, max_context: int) -> Program:
    *body, output = terms(exported)
    rewriter = _Rewriter(Program({MAIN: new_graph()}, {}, max_context))
    for term in body:
        if term.op in _WEIGHTED_OPS and "ids" in term.sources:
            rewriter.view(term)  # Going through these in order keeps the recursion shallow.
    return rewriter.finish(output.first[0])


class _Rewriter:
    def __init__(self, program: Program) -> None:
        self.program = program
        self.positions = graph_input(program.main, "positions")
        self.views: dict[Term, _View] = {}
        self.parts: dict[tuple[fx.Node, tuple[int, ...]], fx.Node] = {}

    def finish(self, result: Term) -> Program:
        logits = projection = self.view(result).node
        while projection.target in (ops.scale, ops.activation):
            projection = operands(projection)[0]
        if projection.target is not ops.linear or not any(self.program.nodes(ops.attention)):
            raise UnsupportedModelError("Cannot compile this model: it is not attention layers under a linear head.")
        self.program.main.output((operands(projection)[0], logits))
        self.program.prune()
        return self.program

    def view(self, term: Term) -> _View:
        if term not in self.views:
            try:
                self.views[term] = self.rewrite(term)
            except _RefusedError as refusal:
                modules = list(term.node.meta.get("nn_module_stack", {}).values())
                place = f" in {modules[-1][0].removeprefix('model.')} ({modules[-1][1]})" if modules else ""
                message = f"Cannot compile this model: the op {term.node.target}{place} {refusal}."
                raise UnsupportedModelError(message) from None
        return self.views[term]

    def rewrite(self, term: Term) -> _View:
        if rms := match_rms_norm(term):
            return self.norm(rms.x, "rms", rms.eps)
        if rotary := match_rotary(term):
            return self.rotary(rotary)
        if x := match_gelu_tanh(term):
            return self.pointwise(ops.activation, x, kind="gelu_tanh")
        match term:
            case Term(op, x) if op in _LAYOUT_OPS:
                view = self.view(x)
                return _View(view.node, view.width, term.call(view.index))
            case Term("embedding", table, index) if table.is_constant:
                return self.embedding(term, table, index)
            case Term("linear", x, weight, bias) if weight.is_constant:
                return self.linear(term, x, self.weight(weight), bias)
            case Term("addmm", bias, x, weight) if weight.is_constant:
                return self.linear(term, x, self.store(weight.parameter, weight.value().T), bias)
            case Term("layer_norm", x, [_]):
                defaults: tuple[Any, ...] = (None, None, None, None, 1e-5)
                weight, bias, eps = (*term.args, *defaults[len(term.args) :])[2:5]
                return self.norm(x, "layer", eps, weight, bias)
            case Term("attention"):
                return self.attention(term)
            case Term("silu" | "relu" | "tanh" as kind, x):
                return self.pointwise(ops.activation, x, kind=kind)
            case Term("gelu", x):
                kind = "gelu_tanh" if term.kwargs.get("approximate") == "tanh" else "gelu"
                return self.pointwise(ops.activation, x, kind=kind)
            case Term("square", x) | Term("pow", x, 2):
                return self.pointwise(ops.mul, x, x)
            case Term("div", x, divisor) if (number := _scalar(divisor)) and not term.kwargs:
                return self.pointwise(ops.scale, x, factor=1 / number)
            case Term("add" | "mul" as op, x, y) if not term.kwargs:
                return self.arithmetic(op, *((y, x) if x.is_constant else (x, y)))
        raise _RefusedError("is not supported")

    # Ops

    def embedding(self, term: Term, table: Term, index: Term) -> _View:
        if index.sources == {"positions"}:
            source, offset = self.positions, int(index.value().flatten()[0])
            if len(table.value()) < self.program.max_context + offset:
                raise _RefusedError(f"has fewer than {self.program.max_context} positions")
        else:
            source, offset = graph_input(self.program.main, "ids"), 0
        return _whole(self.emit(ops.embedding, source, table=self.weight(table), offset=offset), term.shape)

    def linear(self, term: Term, x: Term, weight: WeightName, bias: Term | None) -> _View:
        source = _in_order(self.dense(x))
        return _whole(self.emit(ops.linear, source, weight=weight, bias=bias and self.weight(bias)), term.shape)

    def norm(self, x: Term, kind: str, eps: float, weight: Term | None = None, bias: Term | None = None) -> _View:
        gain, shift = (vector and self.weight(vector) for vector in (weight, bias))
        return self.pointwise(ops.norm, x, kind=kind, size=self.run_size(x), eps=eps, weight=gain, bias=shift)

    def rotary(self, found: Rotary) -> _View:
        view, frequencies = self.dense(found.x), self.store("rotary_frequencies", found.frequencies)
        given = {"head_size": self.run_size(found.x), "frequencies": frequencies, "amplitude": found.amplitude}
        return _View(self.emit(ops.rotary, view.node, self.positions, **given), view.width, view.index)

    def attention(self, term: Term) -> _View:
        query, key, value, scale, softcap = term.args
        views = [self.dense(x) for x in (query, key, value)]
        node = self.emit(
            ops.attention,
            *(_in_order(_View(view.node, view.width, view.index.transpose(1, 2))) for view in views),
            self.positions,
            layer=len(self.program.main.find_nodes(op="call_function", target=ops.attention)),
            heads=query.shape[1],
            kv_heads=key.shape[1],
            scale=scale,
            window=None,  # Until the mask has been read.
            softcap=softcap or None,
            cache="float32",
        )
        return _whole(node, term.shape)

    def arithmetic(self, op: str, x: Term, y: Any) -> _View:
        if isinstance(y, Term) and not y.is_constant:
            return self.pointwise(ops.add if op == "add" else ops.mul, x, y)
        if op == "mul" and (factor := _scalar(y)) is not None:
            return self.view(x) if factor == 1 else self.pointwise(ops.scale, x, factor=factor)
        # A vector that multiplies a bare norm is its gain, and one added to a norm is its bias.
        view, slot = self.dense(x), "weight" if op == "mul" else "bias"
        given = attributes(view.node)
        is_free = view.node.target is ops.norm and given[slot] is None and given["bias"] is None
        if not (is_free and isinstance(y, Term) and y.shape == (given["size"],) == x.shape[-1:]):
            raise _RefusedError("applies a constant that is neither a scale nor part of a norm")
        node = self.emit(ops.norm, *operands(view.node), **given | {slot: self.weight(y)})
        return _View(node, view.width, view.index)

    def pointwise(self, op: Callable[..., Any], *inputs: Term, **given: Any) -> _View:
        first, *others = views = [self.dense(x) for x in inputs]
        if not all(torch.equal(first.index, other.index) for other in others):
            raise _RefusedError("combines values of different layouts")
        return _View(self.emit(op, *(view.node for view in views), **given), first.width, first.index)

    def emit(self, op: Callable[..., Any], *inputs: fx.Node, **given: Any) -> fx.Node:
        return self.program.main.call_function(op, inputs, given)

    # Layouts

    def dense(self, term: Term) -> _View:
        """A view that covers every column of its value. Part of a linear's output becomes a linear of its own."""
        view = self.view(term)
        if view.index.numel() == TOKENS * view.width:
            return view
        columns, rank = torch.unique(view.index % view.width, return_inverse=True)
        if view.node.target is not ops.linear or view.index.numel() != TOKENS * len(columns):
            raise _RefusedError("reads a slice or a repetition of something other than a linear's output")
        key = (view.node, tuple(columns.tolist()))
        if key not in self.parts:
            given = {slot: name and self.weight_rows(name, columns) for slot, name in attributes(view.node).items()}
            self.parts[key] = self.emit(ops.linear, *operands(view.node), **given)
        return _View(self.parts[key], len(columns), view.index // view.width * len(columns) + rank)

    def run_size(self, term: Term) -> int:
        """The length of the last axis, which must be a run of consecutive columns."""
        index, size = self.dense(term).index, term.shape[-1]
        if not (index % size == torch.arange(size)).all() or (index.diff() != 1).any():
            raise _RefusedError("works along an axis that is not consecutive columns")
        return size

    # Weights

    def weight(self, constant: Term) -> WeightName:
        if not constant.is_constant:
            raise _RefusedError("has a weight that depends on the input")
        return self.store(constant.parameter, constant.value())

    def weight_rows(self, name: WeightName, rows: Tensor) -> WeightName:
        whole = self.program.weights[name]
        assert isinstance(whole, FloatWeight)
        first, last = int(rows[0]), int(rows[-1])
        part = whole.tensor[first : last + 1] if last - first + 1 == len(rows) else whole.tensor[rows]
        return self.store(f"{name}@{first}", part)

    def store(self, name: str | None, tensor: Tensor) -> WeightName:
        """Add a weight once, however often it is used. Another tensor with the same name gets a number."""
        name = base = name or "constant"
        for number in range(1, len(self.program.weights) + 2):
            known = self.program.weights.setdefault(name, FloatWeight(tensor))
            assert isinstance(known, FloatWeight)
            if known.tensor.is_set_to(tensor) or torch.equal(known.tensor, tensor):
                break
            name = f"{base}.{number}"
        return WeightName(name)


def _whole(node: fx.Node, shape: tuple[int, ...]) -> _View:
    index = torch.arange(torch.Size(shape).numel()).view(shape)
    return _View(node, index.numel() // TOKENS, index)


def _in_order(view: _View) -> fx.Node:
    if not torch.equal(view.index.flatten(), torch.arange(TOKENS * view.width)):
        raise _RefusedError("reads columns or tokens in a shuffled order")
    return view.node


def _scalar(argument: Any) -> float | None:
    if isinstance(argument, Term):
        is_scalar = argument.is_constant and argument.value().numel() == 1
        return float(argument.value()) if is_scalar else None
    return float(argument)
