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
    """
    graph, device = program.main, statistics_device()
    linears = graph.find_nodes(op="call_function", target=ops.linear)
    generator, totals, count = torch.Generator(device).manual_seed(seed), dict.fromkeys(linears, torch.zeros(())), 0
    for ids in sequences:
        values = {
            graph_input(graph, "ids"): torch.tensor(ids, device=device),
            graph_input(graph, "positions"): torch.arange(len(ids), device=device),
        }
        with torch.enable_grad():
            for node in graph.nodes:
                if callable(node.target):
                    values[node] = _evaluate(program, node, [values[x] for x in operands(node)]).requires_grad_()
            logits, outputs = values[operands(graph.output_node())[1]], [values[node] for node in linears]
            values.clear()
            drawn = torch.multinomial(logits.detach().softmax(-1), 1, generator=generator)[:, 0]
            gradients = torch.autograd.grad(functional.cross_entropy(logits, drawn, reduction="sum"), outputs)
        totals = {node: totals[node] + each.square().sum(0) for node, each in zip(linears, gradients, strict=True)}
        count += len(ids)
    return {node: total / count for node, total in totals.items()}


def _evaluate(program: Program, node: fx.Node, inputs: list[Tensor]) -> Tensor:
    assert callable(node.target)
    if node.target is ops.linear:
        return _FrozenLinear.apply(inputs[0], program, node)
    return node.target(*inputs, **device_attributes(program, node))


class _FrozenLinear(torch.autograd.Function):
    """Widens its weight again for the backward pass. Autograd would keep the whole model in float32."""

    @staticmethod
    def forward(state: Any, x: Tensor, program: Program, node: fx.Node) -> Tensor:
        state.program, state.node = program, node
        return ops.linear(x, **device_attributes(program, node))

    @staticmethod
    def backward(state: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        return gradients[0] @ device_attributes(state.program, state.node)["weight"].dense(), None, None
