"""The two ends of the model that a draft head shares: its token embedding and its output layer."""

from typing import Any

import torch
from torch import Tensor, fx

from infopt.ir import FloatWeight, Program, head, ops
from infopt.ir.analysis import ancestors
from infopt.ir.ports import graph_input, graph_outputs
from infopt.ir.program import attributes, operands


def token_lookup(program: Program) -> fx.Node:
    """The narrowest, since a model may also have a wide table with a part for each layer."""
    return min(graph_input(program.main, "ids").users, key=lambda node: program.resolve(node)["table"].shape[1])


def output_layer(program: Program, tokens: Tensor, width: int) -> tuple[Tensor, Tensor]:
    """Its matrix and bias for these tokens, as they act on a hidden state through any change of basis."""
    hidden, layer = graph_outputs(program.main)["hidden"], head(program.main)
    weights = (program.resolve(layer).get(slot) for slot in ("weight", "bias"))
    weight, bias = (each and FloatWeight(each.rows(tokens)) for each in weights)
    values = {hidden: torch.cat([torch.eye(width), torch.zeros(1, width)])}
    for node in sorted(ancestors(operands(layer), stop=[hidden])):
        values[node] = program.evaluate(node, values)
    logits = ops.linear(values[operands(layer)[0]], weight=weight, bias=bias)
    return (logits[:-1] - logits[-1]).T, logits[-1]


def finishing_ops(program: Program) -> list[tuple[Any, dict[str, Any]]]:
    """Those between the output layer and the logits, such as a soft cap."""
    nodes = ancestors([graph_outputs(program.main)["logits"]], stop=[head(program.main)])
    return [(node.target, attributes(node)) for node in sorted(nodes)]
