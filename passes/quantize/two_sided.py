"""Rounds attention's projections so that the errors in each head's outputs cancel too.

GPTQ takes every output to matter equally and by itself. But an error in a query matters only along the directions that
the keys take, and so on. So the Hessian is taken to be a Kronecker product with a second factor, over the outputs
(YAQA, Tseng et al., 2025). Outputs are rounded a few at a time, and those still to come are moved to cancel the error.

That factor needs no pass back through the whole model: gradients from the end of the sublayer do as well (compare BoA,
Kim et al., 2024). Nearly all of its gain lies within a head, so only those blocks are kept.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, fx

from infopt.calibration.stream import Stream, statistics_device
from infopt.ir import Program, linear_groups, ops, sublayers, widths
from infopt.ir.analysis import ancestors
from infopt.ir.program import attributes

from .gptq import Gptq, Rounded, dequantized

_BATCHES = 4
_ROUNDS = 16
"""A block's outputs are rounded in this many turns. Those of one turn cannot cancel each other's errors."""
_DAMPING = 0.2
"""Of each output's own energy."""


@dataclass(frozen=True)
class Projections:
    """Linears that read one value, and lead to the queries, keys or values of an attention."""

    linears: tuple[fx.Node, ...]
    end: fx.Node
    """The result of their sublayer."""
    block: int
    """The outputs of one head."""

    def output_moments(self, stream: Stream, seed: int) -> Tensor:
        """`[blocks, block, block]`: how errors in the linears' outputs, side by side, add up at the `end`.

        They are the second moments of the gradients of random directions there. As with inputs, each token is weighted
        by the inverse of its norm. A sequence's first is left out: as an attention sink it would dwarf the rest.
        """
        generator, sums = torch.Generator(statistics_device()).manual_seed(seed), []
        for number, positions in enumerate(stream.positions[:_BATCHES]):
            gradients = self._gradients(stream, number, generator) * (positions > 0)[:, None]
            norms = gradients.norm(dim=1, keepdim=True)
            weighted = gradients * (norms + 0.1 * norms.median() + 1e-20).rsqrt()
            blocks = weighted.unflatten(1, (-1, self.block)).transpose(0, 1)
            sums.append(blocks.mT @ blocks)
        return torch.stack(sums).sum(0)

    def _gradients(self, stream: Stream, batch: int, generator: torch.Generator) -> Tensor:
        outputs: dict[fx.Node, Tensor] = {}

        def watch(node: fx.Node, operands: list[Tensor], result: Tensor) -> Tensor:
            return outputs.setdefault(node, result.requires_grad_()) if node in self.linears else result

        with torch.enable_grad():
            (result,) = stream.fork_batch(batch, watch).values(self.end)
        directions = torch.randn(result.shape, generator=generator, device=result.device)
        return torch.cat(torch.autograd.grad(result, [outputs[linear] for linear in self.linears], directions), 1)


def attention_projections(program: Program) -> dict[fx.Node, Projections]:
    """By the first linear of their group. With parallel branches, the group has the MLP's linears as well."""
    found, width, groups = {}, widths(program, program.main), linear_groups(program.main)
    for sublayer in sublayers(program.main):
        for attention in (node for node in sublayer.nodes if node.target is ops.attention):
            before = ancestors([attention], [sublayer.source]).intersection(sublayer.nodes)
            head_size = width[attention] // attributes(attention)["heads"]
            for group in groups:
                if linears := tuple(filter(before.__contains__, group)):
                    block = math.gcd(head_size, *map(width.__getitem__, linears))
                    found[group[0]] = Projections(linears, sublayer.nodes[-1], block)
    return found


def round_two_sided(gptq: Gptq, matrix: Tensor, moments: Tensor, bits: int) -> Rounded:
    """With `moments = F.T @ F` and `F` lower triangular, the loss is GPTQ's on the rows of `F @ errors`.

    Each such row holds one output's errors and those of the outputs before it, which only shift what it aims at.
    """
    count, block, _ = moments.shape
    cost = moments.diagonal(0, 1, 2) * gptq.error_variances(matrix).view(count, block)
    blocks, order = torch.arange(count, device=cost.device)[:, None], cost.argsort(dim=1, descending=True, stable=True)
    factor = _factor(moments[blocks[..., None], order[..., None], order[:, None]])
    errors, turns, size = matrix.unflatten(0, (count, block))[blocks, order], [], math.ceil(block / _ROUNDS)
    for start in range(0, block, size):  # Until it is rounded, a weight is all error.
        own = slice(start, start + size)
        earlier = factor[:, own, :start] @ errors[:, :start]
        targets = errors[:, own] + torch.linalg.solve_triangular(factor[:, own, own], earlier, upper=False)
        rounded = gptq.round(targets.flatten(0, 1), bits)
        errors[:, own] -= dequantized(rounded, gptq.group_size).view_as(targets)
        turns.append([part.unflatten(0, (count, -1)) for part in rounded])
    levels, scales = (torch.cat(parts, 1)[blocks, order.argsort(1)].flatten(0, 1) for parts in zip(*turns, strict=True))
    return levels, scales


def _factor(moments: Tensor) -> Tensor:
    """Factorized as correlations, since the outputs' energies lie orders of magnitude apart."""
    energy = moments.diagonal(0, 1, 2)
    spread = (energy + 0.01 * energy.median(1, keepdim=True).values + 1e-6 * energy.mean() + 1e-30).sqrt()
    correlations = moments / spread[:, None] / spread[..., None]
    correlations.diagonal(0, 1, 2).fill_(1 + _DAMPING)
    return torch.linalg.cholesky_ex(correlations.flip(1, 2)).L.flip(1, 2).mT * spread[:, None]
