"""Calibrated quantization of routed experts.

Each expert is rounded for the tokens that chose it, weighted by its share of them. An expert may have had few or none,
so its second moments start from a prior, which counts as a fixed number of tokens.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, fx

from infopt.calibration.stream import Stream, statistics_device
from infopt.ir import FloatWeight, Program, QuantizedWeight, WeightName, ops
from infopt.ir.mixtures import Mixture, mixtures
from infopt.ir.program import attributes, operands
from infopt.ir.weights import unstack

from .gptq import Gptq
from .moments import Hessian, block_sizes, second_moments, token_weights, weighted_sums
from .transform import Transform

_PRIOR = 0.5
"""Tokens, for each of an expert's inputs."""


def quantize_stack(
    program: Program, node: fx.Node, stream: Stream, bits: int, group_size: int, seed: int
) -> tuple[Tensor, QuantizedWeight]:
    """The gain, which has a row for each expert unless they share their input, and the stack."""
    mixture = next(each for each in mixtures(program.main) if node in each.stacks)
    values = {x: list(stream.values(x)) for x in sorted([*operands(node), mixture.shares])}
    batches = values[operands(node)[0]]
    choices, shares = torch.cat(values[operands(node)[1]]), torch.cat(values[mixture.shares])
    stack = unstack(program.resolve(node)["weight"], attributes(node)["experts"])
    inputs, matrices = stack[0].shape[1], (each.dense().to(statistics_device()) for each in stack)
    if is_shared := batches[0].shape[1] == inputs:
        prior = second_moments(batches)
        energy = torch.stack([each.dense().square().sum(0) for each in stack]).sum(0).to(statistics_device())
        transform = Transform.fit(prior, energy, False, seed)
    rows, weights = torch.cat(batches).view(-1, inputs), shares.abs() / shares.abs().mean().clamp(min=1e-20)
    if not is_shared:  # Other experts' neurons say nothing of this one's, but for their size.
        typical = rows.square().mean(1).median()
        prior = Hessian([torch.eye(size, device=rows.device) * typical for size in block_sizes(inputs)])

    gains, parts = [], []
    for expert, matrix in enumerate(matrices):
        token, choice = (choices == expert).nonzero(as_tuple=True)
        seen = rows[token if is_shared else token * choices.shape[1] + choice]
        hessian = _moments(seen, weights[token, choice], prior)
        if not is_shared:
            transform = Transform.fit(hessian, matrix.square().sum(0), False, seed)
        gains.append(transform.gain)
        parts.append(Gptq(transform.of_hessian(hessian), group_size).quantize(transform.of_weights(matrix), bits))
    return gains[0] if is_shared else torch.stack(gains), QuantizedWeight.stack(parts)


def _moments(x: Tensor, shares: Tensor, prior: Hessian) -> Hessian:
    if not len(x):
        return Hessian(prior.blocks)
    (weights,), pseudo_tokens = token_weights([x]), _PRIOR * x.shape[1]
    pairs = zip(weighted_sums([x], [shares * weights / weights.mean()]), prior.blocks, strict=True)
    return Hessian([own.add_(other, alpha=pseudo_tokens).div_(shares.sum() + pseudo_tokens) for own, other in pairs])


def insert_own_transforms(program: Program, node: fx.Node, gains: Tensor) -> None:
    """Make each expert of a stack read its input in its own basis."""
    (source, choices), graph, name = operands(node), node.graph, WeightName(f"{attributes(node)['weight']}.gains")
    program.weights[name] = FloatWeight(gains)
    with graph.inserting_before(node):
        own_gains = graph.call_function(ops.expert_rows, (choices,), {"table": name})
        moved = graph.call_function(ops.mul, (source, own_gains))
        node.update_arg(0, graph.call_function(ops.hadamard, (moved,), {"size": Transform(gains[0], False).size}))


def split_busy(program: Program, mixture: Mixture, busy: Sequence[int]) -> list[str]:
    """Give these experts stacks of their own, so that they can have more bits (MC-MoE, Huang et al., 2025).

    Each stack gives zeros for the other's experts, so their results are added. Returns the names of the busy stacks.
    """
    graph, rest = mixture.mix.graph, [expert for expert in range(mixture.experts) if expert not in busy]
    halves = [mixture.subset(program, [*own], name, mixture.experts) for name, own in (("busy", busy), ("rest", rest))]
    for node, *parts in zip(mixture.stacks, *halves, strict=True):
        with graph.inserting_before(node):
            node.replace_all_uses_with(graph.call_function(ops.add, tuple(parts)))
        graph.erase_node(node)
    return [str(attributes(node)["weight"]) for node in halves[0]]
