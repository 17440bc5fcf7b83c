"""A program: one or more graphs over one set of weights."""

import copy
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, fx

from infopt.ir.draft_tables import DraftTables
from infopt.ir.ports import graph_outputs
from infopt.ir.provenance import Provenance
from infopt.ir.signature import ENCODER_TASKS, MAIN, Task, TokenBudget
from infopt.ir.weights import Weight, WeightName
from infopt.support.hashing import content_key


def operands(node: fx.Node) -> list[fx.Node]:
    """The values that a node reads, in order."""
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
    rope_switch: int | None = None
    """With LongRoPE, the length past which a whole sequence is computed otherwise."""
    provenance: dict[str, Provenance] = field(default_factory=dict)
    """By the name of a linear's weight. A pass that rescales or reorders one must update its entry, or drop it."""
    task: Task = "generate"
    separator: int | None = None
    """For a cross-encoder, the token that ends a pair's first text. `run` tells the token types by it."""
    encoder: "Program | None" = None
    """The first half of an encoder-decoder, which makes the static state that this one reads."""
    start_token: int | None = None
    """With an encoder, the token that every output follows."""
    frame_width: int = 0
    """Of an encoder that takes frames of speech."""

    @property
    def is_encoder(self) -> bool:
        return self.task in ENCODER_TASKS

    @property
    def main(self) -> fx.Graph:
        return self.graphs[MAIN]

    @property
    def halves(self) -> list["Program"]:
        """Itself, after its encoder if it has one."""
        return [self.encoder, self] if self.encoder else [self]

    @property
    def size(self) -> int:
        """Bytes of weights."""
        return sum(weight.nbytes for half in self.halves for weight in half.weights.values())

    def copy(self) -> "Program":
        """A program that can be rewritten without changing this one. Weights are immutable, so they are shared."""
        graphs = {name: copy.deepcopy(graph) for name, graph in self.graphs.items()}
        weights, provenance, encoder = dict(self.weights), dict(self.provenance), self.encoder and self.encoder.copy()
        return replace(self, graphs=graphs, weights=weights, provenance=provenance, encoder=encoder)

    def store(self, name: str, weight: Weight) -> WeightName:
        """Add a weight once, however often it is stored. Another of the same name gets a number."""
        for numbered in itertools.chain([name], (f"{name}.{number}" for number in itertools.count(1))):
            if _are_equal(self.weights.setdefault(numbered, weight), weight):
                break
        return WeightName(numbered)

    def tensors(self) -> dict[str, Tensor]:
        """What an artifact stores of the weights."""
        return {key: tensor for name, weight in self.weights.items() for key, tensor in weight.tensors(name).items()}

    def digest(self) -> str:
        """A hash of the graphs and of every weight's contents, for cache keys."""
        structure = [f"{self.max_context} {name} {graph}" for name, graph in self.graphs.items()]
        structure += [repr(each) for each in (self.token_budget, self.rope_switch) if each]
        weights = [f"{name} {weight.shape} {weight.format} {weight.digest}" for name, weight in self.weights.items()]
        return content_key([*structure, *weights, *(half.digest() for half in self.halves[:-1])])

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
        self.provenance = {name: self.provenance[name] for name in self.weights if name in self.provenance}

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
        source: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """The last hidden states and logits of every token, by the ops' definitions.

        `prompt` is as in a `Span`. `watch` is shown each node with its result. `source` is what the encoder reads, if
        there is one. Frames of speech stand in the place of ids.
        """
        everything, nodes = torch.arange(len(ids)), list(self.graphs[graph].nodes)
        inputs = self.inputs(ids, everything if positions is None else positions, everything >= prompt)
        inputs = {"wanted": everything, "states": states, "adapter": torch.zeros(len(ids), 1)} | inputs
        if self.encoder:
            assert source is not None, "an encoder-decoder needs a source"
            inputs["static"] = [self.encoder.run(source)[1]]
        values: dict[fx.Node, Any] = {node: inputs[node.target] for node in nodes if node.op == "placeholder"}
        last_reader = {operand: node for node in nodes for operand in node.all_input_nodes}
        for node in (node for node in nodes if node.op == "call_function"):
            values[node] = self.evaluate(node, values)
            if watch:
                watch(node, values[node])
            for operand in node.all_input_nodes:
                if last_reader[operand] is node:
                    del values[operand]
        outputs = graph_outputs(self.graphs[graph])
        return values[outputs["hidden"]], values[outputs["logits"]]

    def inputs(self, ids: Tensor, positions: Tensor, generated: Tensor) -> dict[str, Any]:
        """The main graph's, by name, for sequences that are laid end to end."""
        ends = torch.cat([positions.diff() != 1, positions.new_ones(1, dtype=torch.bool)])
        last_positions = positions[ends][ends.cumsum(0) - ends.long()]
        is_long = (last_positions >= (self.rope_switch or torch.inf)).float()[:, None]
        found = {"ids": ids, "positions": positions, "generated": generated, "is_long": is_long}
        if not self.is_encoder:
            return found
        if self.frame_width:
            return found | {"frames": ids}
        is_separator = (ids == (-1 if self.separator is None else self.separator)).long()
        earlier = is_separator.cumsum(0) - is_separator
        in_own_text = earlier - earlier[torch.arange(len(ids), device=ids.device) - positions]
        return found | {"token_types": in_own_text.clamp(max=1), "pooled": torch.ones_like(is_long)}


def _are_equal(first: Weight, second: Weight) -> bool:
    pairs = zip(first.tensors("").values(), second.tensors("").values(), strict=True)
    return first.format == second.format and all(x.is_set_to(y) or torch.equal(x, y) for x, y in pairs)
