"""How much an error in each output of each linear would change a program's predictions."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, fx
from torch.nn import functional

from infopt.calibration.stream import device_attributes, statistics_device
from infopt.ir import Program, ops
from infopt.ir.program import graph_input, operands


def output_sensitivities(program: Program, sequences: Iterable[list[int]], seed: int) -> dict[fx.Node, Tensor]:
    """Small independent errors of variance `v` in an output raise the mean KL divergence by `v / 2` times its figure.

    That is the diagonal of the Fisher information: the squared gradient of the surprise at tokens that are drawn from
    the program's own predictions. Memory holds every activation of one sequence.

    A sequence's first token is left out. As an attention sink it has gradients that dwarf the rest, but its activations
    are much the same in every text, so a calibrated pass fits them and leaves little error there.
    """
    linears = program.main.find_nodes(op="call_function", target=ops.linear)
    with statistics_device():
        totals = {node: torch.zeros(program.resolve(node)["weight"].shape[0]) for node in linears}
    generator, count = torch.Generator(statistics_device()).manual_seed(seed), 0
    for ids in sequences:
        with torch.enable_grad():
            logits = _logits(program, ids, totals)
            drawn = torch.multinomial(logits.detach().softmax(-1), 1, generator=generator)[:, 0]
            functional.cross_entropy(logits, drawn, reduction="sum").backward()
        del logits
        count += len(ids)
    return {node: total / count for node, total in totals.items()}


def _logits(program: Program, ids: list[int], totals: dict[fx.Node, Tensor]) -> Tensor:
    graph = program.main
    with statistics_device():
        values = {graph_input(graph, "ids"): torch.tensor(ids), graph_input(graph, "positions"): torch.arange(len(ids))}
    for node in graph.nodes:
        if callable(node.target):
            inputs = [values[x] for x in operands(node)]
            if node in totals:
                values[node] = _MeasuredLinear.apply(inputs[0], program, node, totals[node])
            else:
                values[node] = node.target(*inputs, **device_attributes(program, node)).requires_grad_()
            for operand in node.all_input_nodes:
                if max(operand.users) is node:
                    del values[operand]
    return values[operands(graph.output_node())[1]]


class _MeasuredLinear(torch.autograd.Function):
    """Adds its outputs' squared gradients to `total`, and widens its weight again rather than keep it in float32."""

    @staticmethod
    def forward(state: Any, x: Tensor, program: Program, node: fx.Node, total: Tensor) -> Tensor:
        state.program, state.node, state.total = program, node, total
        return ops.linear(x, **device_attributes(program, node))

    @staticmethod
    def backward(state: Any, *gradients: Tensor) -> tuple[Tensor, None, None, None]:
        state.total += gradients[0][1:].square().sum(0)
        return gradients[0] @ device_attributes(state.program, state.node)["weight"].dense(), None, None, None
