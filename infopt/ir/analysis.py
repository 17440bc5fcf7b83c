"""Finds a model's structure from dataflow alone: its head, routers and groups of linears, and what a token reads."""

from collections.abc import Iterable

from torch import fx

from infopt.ir import ops
from infopt.ir.ops.sparse_attention import tokens_read
from infopt.ir.ports import graph_features, graph_input, graph_outputs
from infopt.ir.program import Program, attributes, operands, weight_names
from infopt.ir.signature import GraphSignature, Routing, Signature, Window
from infopt.ir.state import NO_STATE
from infopt.ir.verifier import recurrent_states, widths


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
    while node.target not in (ops.linear, ops.two_stage_linear):
        node = operands(node)[0]
    return node


def heads(program: Program) -> list[fx.Node]:
    """The main graph's head, or nothing for an encoder."""
    return [] if program.is_encoder else [head(program.main)]


def signature(program: Program) -> Signature:
    """What a runtime needs to know about `program` to step it."""
    graphs = {}
    for name, graph in program.graphs.items():
        hidden, logits = map(widths(program, graph).__getitem__, graph_outputs(graph).values())
        has_state = any(ops.spec_of(node).state for node in calls(graph))
        takes_states, is_sparse = (bool(graph_input(graph, each).users) for each in ("states", "generated"))
        graphs[name] = GraphSignature(hidden, logits, takes_states, has_state, is_sparse, bool(graph_features(graph)))
    lookups = map(program.resolve, graph_input(program.main, "ids").users)
    vocabulary = min((given["table"].shape[0] for given in lookups if given.get("default_row") is None), default=0)
    copied = ("max_context", "token_budget", "rope_switch", "task", "start_token", "frame_width")
    return Signature(
        graphs,
        vocabulary,
        recurrent=sum(recurrent_states(program).values(), NO_STATE),
        routing=routing(program),
        sparse_after=sparse_after(program),
        encoder=signature(program.encoder) if program.encoder else None,
        **{name: getattr(program, name) for name in copied},
    )


def sparse_after(program: Program) -> int | None:
    chosen = (attributes(node).get("pages") for node in program.nodes(ops.attention))
    return min((tokens_read(pages) for pages in chosen if pages), default=None)


def routing(program: Program) -> Routing | None:
    stacks = {attributes(node)["weight"] for node in calls(program.main) if node.target is ops.expert_linear}
    if not stacks:
        return None
    read = bytes_read(program, program.main)
    chosen = sum(read[name] for name in stacks)
    return Routing(sum(read.values()) - chosen, sum(program.weights[name].nbytes for name in stacks), chosen)


def windows(program: Program) -> list[Window]:
    """Each that some attention has, once."""
    return sorted({Window.of(**attributes(node)) for node in program.nodes(ops.attention)})


def shares_read(program: Program, graph: fx.Graph) -> dict[str, float]:
    """How much of each weight one token reads, were it dense."""
    width, found = widths(program, graph), dict[str, float]()
    for node in calls(graph):
        declare = ops.spec_of(node).share_read
        declared = declare(*map(width.get, operands(node)), **program.resolve(node)) if declare else {}
        shares = {attributes(node)[slot]: share for slot, share in declared.items()}
        found |= {name: max(shares.get(name, 1), found.get(name, 0)) for name in weight_names(node)}
    return found


def bytes_read(program: Program, graph: fx.Graph) -> dict[str, int]:
    return {name: round(share * program.weights[name].nbytes) for name, share in shares_read(program, graph).items()}


def bytes_per_step(program: Program, graph: fx.Graph) -> int:
    return sum(bytes_read(program, graph).values())


def routers(graph: fx.Graph) -> set[fx.Node]:
    """The linears whose results choose experts."""
    linears = set(graph.find_nodes(op="call_function", target=ops.linear))
    choices = [operands(node)[1] for node in graph.find_nodes(op="call_function", target=ops.expert_linear)]
    return {x for node in ancestors(choices, linears) for x in node.all_input_nodes if x in linears}


def linear_groups(graph: fx.Graph) -> list[list[fx.Node]]:
    """The linears, grouped by the value they read. A group shares one format, so that it can be fused.

    Routers stay exact, so they have groups of their own.
    """
    groups: dict[tuple[fx.Node, bool], list[fx.Node]] = {}
    apart = routers(graph)
    for node in graph.nodes:
        if node.target is ops.linear:
            groups.setdefault((operands(node)[0], node in apart), []).append(node)
    return list(groups.values())
