"""The named inputs and outputs of a graph. A backend feeds only the inputs that a graph reads."""

from typing import Any

from torch import fx

INPUTS = {
    "ids": "int64",
    "positions": "int64",
    # The tokens whose results are needed. Only `ops.rows` reads it.
    "wanted": "int64",
    # For draft graphs, a row for each token, as wide as the main graph's last hidden states.
    "states": "float32",
    # Whether each token comes after the prompt. Only `ops.sparsify` reads it.
    "generated": "bool",
    # A column: 1 for the tokens of a sequence that is longer than `Program.rope_switch`, and otherwise 0.
    "is_long": "float32",
    # A column: the number of each token's adapter, or 0. Only a graph that has been given adapters has this input.
    "adapter": "float32",
    # For a cross-encoder: which text of its pair each token belongs to.
    "token_types": "int64",
    # For an encoder, a column: 0 for the tokens of a prompt that is left out of the pooling, and otherwise 1.
    "pooled": "float32",
    # For an encoder of speech, in place of ids: a row of `Program.frame_width` features for each token.
    "frames": "float32",
    # The `StaticState` of each sequence, in a list. Only `ops.cross_attention` reads it, and a backend holds it.
    "static": "list",
}
"""Each one's type."""
_ADDED_ON_USE = ("adapter", "token_types", "pooled", "frames", "static")

OUTPUTS = ("hidden", "logits")
"""An encoder's logits are a text's embedding or its scores, in the row of the text's first token. Those of an
encoder-decoder's first half are the `StaticState`."""
FEATURES = "features"
"""A third output that the main graph may have, for a draft head to attend to. It is as wide as the hidden states,
and has a row for every token."""


def new_graph() -> fx.Graph:
    graph = fx.Graph()
    for name in INPUTS:
        if name not in _ADDED_ON_USE:
            graph.placeholder(name)
    return graph


def graph_input(graph: fx.Graph, name: str) -> fx.Node:
    """It is added to a graph that lacks it."""
    if found := [node for node in graph.find_nodes(op="placeholder") if node.target == name]:
        return found[0]
    with graph.inserting_before():
        return graph.placeholder(name)


def graph_outputs(graph: fx.Graph) -> dict[str, fx.Node]:
    return dict(zip(OUTPUTS, _results(graph), strict=False))


def all_outputs(graph: fx.Graph) -> dict[str, fx.Node]:
    """With the features, if there are any."""
    return dict(zip((*OUTPUTS, FEATURES), _results(graph), strict=False))


def graph_features(graph: fx.Graph) -> fx.Node | None:
    return all_outputs(graph).get(FEATURES)


def set_features(graph: fx.Graph, features: fx.Node | None) -> None:
    graph.output_node().args = ((*graph_outputs(graph).values(), *filter(None, [features])),)


def _results(graph: fx.Graph) -> Any:
    return graph.output_node().args[0]
