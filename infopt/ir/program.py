"""A program: one or more graphs over one set of weights."""

import copy
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from infopt.ir.draft_tables import DraftTables
from infopt.ir.signature import MAIN, TokenBudget
from infopt.ir.weights import Weight, WeightName, raw_bytes
from infopt.support.hashing import content_key

INPUTS = ("ids", "positions", "wanted", "states", "generated")
"""Every graph's inputs. `wanted` lists the tokens whose results are needed, and only `ops.rows` reads it.
`states` is for draft graphs: a row for each token, as wide as the main graph's last hidden states.
`generated` says of each token whether it comes after the prompt, and only `ops.sparsify` reads it."""


def new_graph() -> fx.Graph:
    graph = fx.Graph()
    for name in INPUTS:
        graph.placeholder(name)
    return graph


def graph_input(graph: fx.Graph, name: str) -> fx.Node:
    return graph.find_nodes(op="placeholder")[INPUTS.index(name)]


def operands(node: fx.Node) -> list[fx.Node]:
    """The values that a node reads, in order. Those of the output node are the last hidden states and the logits."""
    found: list[fx.Node] = []
    fx.map_arg(node.args, found.append)
    return found


def attributes(node: fx.Node) -> dict[str, Any]:
    """A node's attributes, with weights by name."""
    return dict(node.kwargs)


def weight_names(node: fx.Node) -> list[WeightName]:
    leaves: list[Any] = []
    fx.node.map_aggregate(node.kwargs, leaves.append)
    return [leaf for leaf in leaves if isinstance(leaf, WeightName)]


@dataclass
class Program:
    graphs: dict[str, fx.Graph]
    weights: dict[str, Weight]
    max_context: int
    """The number of positions for which the program reproduces its source."""
    draft_tables: DraftTables | None = None
    token_budget: TokenBudget | None = None
    """For the runtime to hold the cache to. `run` keeps every token."""

    @property
    def main(self) -> fx.Graph:
        return self.graphs[MAIN]

    @property
    def size(self) -> int:
        """Bytes of weights."""
        return sum(weight.nbytes for weight in self.weights.values())

    def copy(self) -> "Program":
        """A program that can be rewritten without changing this one. Weights are immutable, so they are shared."""
        graphs = {name: copy.deepcopy(graph) for name, graph in self.graphs.items()}
        return Program(graphs, dict(self.weights), self.max_context, self.draft_tables, self.token_budget)

    def tensors(self) -> dict[str, Tensor]:
        """What an artifact stores of the weights."""
        return {key: tensor for name, weight in self.weights.items() for key, tensor in weight.tensors(name).items()}

    def digest(self) -> str:
        """A hash of the graphs and of every weight's contents, for cache keys."""
        structure = [f"{self.max_context} {name} {graph}" for name, graph in self.graphs.items()]
        structure += [repr(self.token_budget)] if self.token_budget else []
        shapes = [f"{name} {weight.shape} {weight.format}" for name, weight in self.weights.items()]
        return content_key(itertools.chain(structure, shapes, map(raw_bytes, self.tensors().values())))

    def nodes(self, *targets: Callable[..., Any]) -> Iterator[fx.Node]:
        """The nodes of every graph that call one of `targets`, in order."""
        for graph in self.graphs.values():
            yield from [node for node in graph.nodes if node.target in targets]

    def prune(self) -> None:
        """Drop the nodes and weights that no output depends on."""
        for graph in self.graphs.values():
            for node in reversed(graph.nodes):
                if node.op == "call_function" and not node.users:
                    graph.erase_node(node)
        used = (name for graph in self.graphs.values() for node in graph.nodes for name in weight_names(node))
        self.weights = {str(name): self.weights[name] for name in used if name in self.weights}

    def resolve(self, node: fx.Node) -> dict[str, Any]:
        """A node's attributes, with weights in place of their names."""
        resolved: Any = fx.node.map_aggregate(node.kwargs, self._resolve)
        return dict(resolved)

    def _resolve(self, leaf: Any) -> Any:
        return self.weights[leaf] if isinstance(leaf, WeightName) else leaf

    def evaluate(self, node: fx.Node, values: dict[fx.Node, Any]) -> Any:
        """One node's result, given those of its operands."""
        assert callable(node.target)
        return node.target(*fx.map_arg(node.args, values.__getitem__), **self.resolve(node))

    def run(
        self,
        ids: Tensor,
        positions: Tensor | None = None,
        *,
        graph: str = MAIN,
        states: Tensor | None = None,
        prompt: int = 1,
        watch: Callable[[fx.Node, Any], None] | None = None,
    ) -> tuple[Tensor, Tensor]:
        """The last hidden states and logits of every token, by the ops' definitions.

        `prompt` is as in a `Span`. `watch` is shown each node with its result.
        """
        everything = torch.arange(len(ids))
        inputs = (ids, everything if positions is None else positions, everything, states, everything >= prompt)
        nodes = list(self.graphs[graph].nodes)
        values: dict[fx.Node, Any] = dict(zip(nodes, inputs, strict=False))
        last_reader = {operand: node for node in nodes for operand in node.all_input_nodes}
        for node in nodes[len(inputs) : -1]:
            values[node] = self.evaluate(node, values)
            if watch:
                watch(node, values[node])
            for operand in node.all_input_nodes:
                if last_reader[operand] is node:
                    del values[operand]
        hidden, logits = (values[result] for result in operands(nodes[-1]))
        return hidden, logits
