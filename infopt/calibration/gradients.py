"""How much a small error in a value would change a program's predictions.

An error `e` raises the KL divergence by about half the mean of `(gradient @ e) ** 2`, where the gradient is that of the
surprise at tokens drawn from the program's own predictions. That mean is the Fisher information.
"""

from collections.abc import Callable, Collection, Iterable

import torch
from torch import Tensor, fx
from torch.nn import functional

from infopt.calibration.divergence import compared
from infopt.calibration.stream import Sequences, Stream, batched, statistics_device
from infopt.ir import Program
from infopt.ir.signature import ENCODER_TASKS, Task

Observer = Callable[[fx.Node, Tensor, Tensor, Tensor], None]
"""It is given a node, and for one batch the node's result, the gradient there and the tokens' positions."""

_BATCH_TOKENS = 512
"""Memory holds every activation of a batch."""


def gradient_batches(sequences: Sequences) -> list[Sequences]:
    return batched(sequences, _BATCH_TOKENS)


def backpropagate(
    program: Program, batches: Iterable[Sequences], nodes: Collection[fx.Node], observe: Observer, seed: int
) -> None:
    def watch(node: fx.Node, operands: list[Tensor], result: Tensor) -> Tensor:
        if node in nodes:
            value = result.detach()
            result.register_hook(lambda gradient: observe(node, value, gradient, stream.positions[0]))
        return result

    generator = torch.Generator(statistics_device()).manual_seed(seed)
    for batch in batches:
        with torch.enable_grad():
            stream = Stream(program, batch, watch)
            (logits,) = stream.logits()
            _surprise(logits, program.task, generator).backward()
        del logits


def _surprise(logits: Tensor, task: Task, generator: torch.Generator) -> Tensor:
    """At a draw from the predictions, which for an encoder are a unit Gaussian at its result."""
    if task in ENCODER_TASKS:
        return (compared(logits, task) * torch.randn(logits.shape, generator=generator, device=logits.device)).sum()
    drawn = torch.multinomial(logits.detach().softmax(-1), 1, generator=generator)[:, 0]
    return functional.cross_entropy(logits, drawn, reduction="sum")


def sensitivities(
    program: Program, batches: Iterable[Sequences], nodes: Collection[fx.Node], seed: int
) -> dict[fx.Node, Tensor]:
    """Small independent errors of variance `v` in a column raise the mean KL divergence by `v / 2` times its figure.

    A sequence's first token is left out. As an attention sink it has gradients that dwarf the rest, but its activations
    are much the same in every text, so a calibrated pass fits them and leaves little error there.
    """
    totals: dict[fx.Node, Tensor] = {}
    tokens = dict.fromkeys(nodes, 0)

    def add(node: fx.Node, value: Tensor, gradient: Tensor, positions: Tensor) -> None:
        totals[node] = totals.get(node, 0) + gradient[positions > 0].square().sum(0)
        tokens[node] += len(positions)

    backpropagate(program, batches, tokens, add, seed)
    return {node: total / tokens[node] for node, total in totals.items()}
