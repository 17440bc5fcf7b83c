"""Finds a transformer's structure from dataflow alone: its head, its residual sublayers and its groups of linears."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from torch import fx

from infopt.ir import ops
from infopt.ir.ports import graph_input, graph_outputs
from infopt.ir.program import Program, attributes, operands, weight_names
from infopt.ir.signature import GraphSignature, Signature, Window
from infopt.ir.verifier import widths


@dataclass(frozen=True)
class Sublayer:
    """One branch that reads the residual stream and is added back to it."""

    layer: int
    kind: Literal["attn", "mlp"]
    source: fx.Node
    """The value of the residual stream that the branch reads."""
    nodes: tuple[fx.Node, ...]
    """The branch in order, its norms included. Parallel attention and MLP branches may share the first norm."""
    join: fx.Node
    """The sum that takes the branch's last node. Replacing it by its other operand removes the sublayer."""

    @property
    def name(self) -> str:
        return f"{self.layer}.{self.kind}"

    @property
    def linears(self) -> tuple[fx.Node, ...]:
        """The projections that read the stream, then the one that writes it."""
        return tuple(node for node in self.nodes if node.target is ops.linear)

    @property
    def own_nodes(self) -> list[fx.Node]:
        """Those that nothing needs once the sublayer is gone."""
        own = {self.nodes[-1]}
        for node in reversed(self.nodes):
            if own.issuperset(node.users):
                own.add(node)
        return sorted(own)


def ancestors(nodes: Iterable[fx.Node], stop: Iterable[fx.Node] = ()) -> set[fx.Node]:
    """`nodes` and everything they depend on, going no further back than `stop`, which is left out."""
    found, pending, barrier = set(), list(nodes), set(stop)
    while pending:
        node = pending.pop()
        if node not in found and node not in barrier:
            found.add(node)
            pending += node.all_input_nodes
    return found


def calls(graph: fx.Graph) -> list[fx.Node]:
    """The nodes that are ops."""
    return [node for node in graph.nodes if node.op == "call_function"]


def head(graph: fx.Graph) -> fx.Node:
    """The linear that makes the logits."""
    node = graph_outputs(graph)["logits"]
    while node.target is not ops.linear:
        node = operands(node)[0]
    return node


def signature(program: Program) -> Signature:
    """What a runtime needs to know about `program` to step it."""
    graphs = {}
    for name, graph in program.graphs.items():
        hidden, logits = map(widths(program, graph).__getitem__, graph_outputs(graph).values())
        has_state = any(ops.spec_of(node).state for node in calls(graph))
        takes_states, is_sparse = (bool(graph_input(graph, each).users) for each in ("states", "generated"))
        graphs[name] = GraphSignature(hidden, logits, takes_states, has_state, is_sparse)
    lookups = map(program.resolve, graph_input(program.main, "ids").users)
    vocabulary = min(given["table"].shape[0] for given in lookups if given.get("default_row") is None)
    return Signature(graphs, vocabulary, program.max_context, program.token_budget, program.rope_switch)


def windows(program: Program) -> list[Window]:
    """Each that some attention has, once."""
    return sorted({Window.of(**attributes(node)) for node in program.nodes(ops.attention)})


def bytes_per_step(program: Program, graph: fx.Graph) -> int:
    """Of the weights that one token reads whole, were it dense."""
    names = {name for node in calls(graph) if ops.spec_of(node).reads_weights_whole for name in weight_names(node)}
    return sum(program.weights[name].nbytes for name in names)


def linear_groups(graph: fx.Graph) -> list[list[fx.Node]]:
    """The linears, grouped by the value they read. A group shares one format, so that it can be fused."""
    groups: dict[fx.Node, list[fx.Node]] = {}
    for node in graph.nodes:
        if node.target is ops.linear:
            groups.setdefault(operands(node)[0], []).append(node)
    return list(groups.values())


def sublayers(graph: fx.Graph) -> list[Sublayer]:
    """The attention and MLP branches of a graph that has not been fused, in order.

    A branch ends in a linear, perhaps followed by a norm or a scale, that feeds a sum. Walking back from there, the
    stream is the latest value that also reaches that sum without passing through any linear.
    """
    order = {node: index for index, node in enumerate(graph.nodes)}
    found: list[Sublayer] = []
    layer = 0
    for node in graph.find_nodes(op="call_function", target=ops.linear):
        end = node
        while len(end.users) == 1 and (user := next(iter(end.users))).target in (ops.norm, ops.scale):
            end = user
        join = next(iter(end.users))
        if join.target is not ops.add:
            continue
        stream = _stream_before(join, end)
        branch = sorted((n for n in ancestors([end], stream) if n.op != "placeholder"), key=order.__getitem__)
        sources = {operand for n in branch for operand in n.all_input_nodes if operand in stream}
        if len(sources) != 1 or not _is_sublayer(branch, *sources):
            continue
        kind: Literal["attn", "mlp"] = "attn" if any(ops.spec_of(n).mixes_tokens for n in branch) else "mlp"
        if found and (kind == "attn" or found[-1].kind == "mlp"):
            layer += 1
        found.append(Sublayer(layer, kind, sources.pop(), tuple(branch), join))
    return found


def _is_sublayer(branch: list[fx.Node], source: fx.Node) -> bool:
    """Not if it is a low-rank shortcut, which has no activation, or if it reads an earlier layer's keys."""
    plain = (ops.linear, ops.norm, ops.scale, ops.gain, ops.hadamard, ops.sparsify)
    is_shortcut = all(node.target in plain for node in branch)
    return not is_shortcut and all(node > source for node in branch if node.target is ops.linear)


def _stream_before(join: fx.Node, end: fx.Node) -> set[fx.Node]:
    """The values that reach `join`, or the sum that alone reads it, by a path without `end` and without linears."""
    if len(join.users) == 1 and (user := next(iter(join.users))).target is ops.add:
        join = user  # Parallel branches are summed with each other before the stream joins them.
    stream, pending = set(), [join]
    while pending:
        node = pending.pop()
        if node is not end and node not in stream:
            stream.add(node)
            if node.target in (ops.add, ops.norm, ops.scale):
                pending += node.all_input_nodes
    return stream
