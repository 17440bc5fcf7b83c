"""Replaces ops by their decompositions, for a backend that has no kernel for them."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from torch import Tensor, fx

from infopt.ir.ops.spec import SPECS, Op, Symbol, spec_of
from infopt.ir.program import Program, operands
from infopt.ir.verifier import widths
from infopt.ir.weights import Weight, WeightName

DERIVED = "derived."


def decompose(program: Program, native: Collection[str] = ()) -> Program:
    """A copy with only primitives, and the composite ops that are named as `native`."""
    program = program.copy()
    for graph in program.graphs.values():
        width = widths(program, graph)
        for node in [node for node in graph.nodes if callable(node.target) and spec_of(node).decomposition]:
            assert callable(node.target)
            symbols = tuple(_Node(program, native, x, width[x]) for x in operands(node))
            with graph.inserting_before(node):
                result = symbols[0].emit(node.target, symbols, dict(node.kwargs))
            node.replace_all_uses_with(result.node)
            graph.erase_node(node)
            width[result.node] = result.width
    program.prune()
    return program


def derived_tensors(program: Program) -> dict[str, Tensor]:
    """Those that decompositions added. They are not in the artifact, so a build has to keep them."""
    return {name: tensor for name, tensor in program.tensors().items() if name.startswith(DERIVED)}


@dataclass
class _Node(Symbol):
    program: Program
    native: Collection[str]
    node: fx.Node
    width: int

    def __post_init__(self) -> None:
        self.max_context = self.program.max_context

    def emit(self, op: Op, operands: tuple[Any, ...], attributes: dict[str, Any]) -> "_Node":
        decomposition = None if op.__name__ in self.native else SPECS[op].decomposition
        if decomposition and (result := decomposition(*operands, **attributes)):
            return result
        node = self.node.graph.call_function(op, tuple(x.node for x in operands), attributes)
        width = SPECS[op].width(*(x.width for x in operands), **self.program.resolve(node))
        return _Node(self.program, self.native, node, width)

    def store(self, name: str, weight: Weight) -> WeightName:
        return self.program.store(DERIVED + name, weight)
