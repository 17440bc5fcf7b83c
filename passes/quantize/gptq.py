"""Rounds a matrix one input at a time, and moves the inputs still to come so as to cancel each rounding error.

This is GPTQ (Frantar et al., 2022), with the search for scales inside it: each group is rounded at several scales,
feedback included, and each row keeps the one that really did best. A scale searched beforehand fits weights that the
feedback then moves.
"""

import torch
from torch import Tensor

from infopt.ir import QuantizedWeight
from infopt.ir.weights.rounding import extreme_scales

from .moments import Hessian, damped_cholesky

_CANDIDATES = 16
_SPREAD = (-1.25, 1.0)
"""Where the scales tried put the end of the range, in levels past a group's largest weight."""
_RUN, _LEAF = 256, 8
"""So many inputs take earlier errors in one matrix product: those of earlier groups, and those of their own."""


class Gptq:
    """For all matrices that read one input. Errors are fed back within each block of the Hessian."""

    def __init__(self, hessian: Hessian, group_size: int) -> None:
        self._group_size, self._sizes = group_size, hessian.sizes
        self._blocks = [_Block(block, hessian.damping, group_size) for block in hessian.blocks]

    def quantize(self, matrix: Tensor, bits: int) -> QuantizedWeight:
        parts = zip(self._blocks, matrix.split(self._sizes, 1), strict=True)
        levels, scales = zip(*(block.round(part, bits) for block, part in parts), strict=True)
        return QuantizedWeight.from_levels(torch.cat(levels).T.cpu(), torch.cat(scales).T.cpu(), bits, self._group_size)

    def error_variances(self, matrix: Tensor) -> Tensor:
        """What `quantize` would leave in each output, up to a factor that depends only on the width."""
        return matrix.square() @ torch.cat([block.costs[block.order.argsort()] for block in self._blocks])


class _Block:
    """Inputs with more energy go first."""

    def __init__(self, hessian: Tensor, damping: float, group_size: int) -> None:
        energy = hessian.diagonal()
        inputs = torch.arange(len(energy), device=energy.device)
        groups = [group[energy[group].argsort(descending=True, stable=True)] for group in inputs.split(group_size)]
        self._group_size, self._groups = group_size, sorted(groups, key=lambda group: -float(energy[group].mean()))
        self.order = torch.cat(self._groups)
        self._feedback, self.costs = _factorize(hessian[self.order][:, self.order], damping)

    def round(self, matrix: Tensor, bits: int) -> tuple[Tensor, Tensor]:
        """The levels `[inputs, outputs]` and the scales `[groups, outputs]`."""
        # An input to a row, so that each step works on contiguous memory. Until it is rounded, a weight is all error.
        errors = matrix.T[self.order]
        levels, scales = torch.empty_like(errors, dtype=torch.int8), errors.new_empty(len(self._groups), len(matrix))
        start, run = 0, slice(0, 0)
        for group in self._groups:
            own = slice(start, start + len(group))
            if own.stop > run.stop:
                run = slice(start, start + _RUN)
                moved = errors[run].addmm(self._feedback[run, :start], errors[:start])
            near = slice(run.start, start)
            targets = moved[start - run.start :][: len(group)].addmm_(self._feedback[own, near], errors[near])
            chosen, step = _round_group(targets, errors[own], self._feedback[own, own], self.costs[own], bits)
            errors[own] -= chosen * step
            levels[own], scales[int(group[0]) // self._group_size], start = chosen, step, own.stop
        return levels[self.order.argsort()], scales


def _round_group(targets: Tensor, weights: Tensor, feedback: Tensor, costs: Tensor, bits: int) -> tuple[Tensor, Tensor]:
    """The levels `[inputs, outputs]` and the scales `[outputs]` of one group."""
    half = 2 ** (bits - 1)
    shares = 1 + torch.linspace(*_SPREAD, _CANDIDATES, device=targets.device) / half
    steps = (shares[:, None] * extreme_scales(targets.T, bits).T).half().float()  # [candidates, outputs]
    # Input i aims at targets[i] + feedback[i] @ (weights - levels * step). Here that is in units of the step.
    aims = (targets.addmm(feedback, weights)[:, None] * torch.where(steps == 0, 0, 1 / steps)).flatten(1)
    levels = torch.empty_like(aims)
    for start in range(0, len(aims), _LEAF):
        stop = min(start + _LEAF, len(aims))
        aims[start:stop].addmm_(feedback[start:stop, :start], levels[:start], alpha=-1)
        for row in range(start, stop):
            aim = aims[row].addmv_(levels[start:row].T, feedback[row, start:row], alpha=-1)
            torch.round(aim, out=levels[row]).clamp_(-half, half - 1)
    losses = (costs @ aims.sub_(levels).square_()).view_as(steps) * steps.square()
    best = losses.min(0).indices * steps.shape[1] + torch.arange(steps.shape[1], device=steps.device)
    return levels[:, best], steps.flatten()[best]


def _factorize(hessian: Tensor, damping: float) -> tuple[Tensor, Tensor]:
    """How much of each earlier input's error to add to an input before rounding it, and what its own error costs.

    With `hessian = L.T @ D @ L` and `L` unit lower triangular, those are `L - I` and `D` (Chee et al., 2023, show that
    this is GPTQ). One Cholesky factorization of the reversed matrix gives both, with no inverse.
    """
    factor = damped_cholesky(hessian.flip(0, 1), damping)
    return (factor / factor.diagonal()).flip(0, 1).T.tril(-1).contiguous(), factor.diagonal().flip(0).square()
