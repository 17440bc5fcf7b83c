"""Rounds a matrix one input at a time, and moves the inputs still to come so as to cancel each rounding error.

This is GPTQ (Frantar et al., 2022), with the search for scales inside it: each group is rounded at several scales,
feedback included, and each row keeps the one that really did best. A scale searched beforehand fits weights that the
feedback then moves.
"""

import torch
from torch import Tensor

from infopt.errors import NumericalError
from infopt.ir import QuantizedWeight
from infopt.ir.weights.rounding import extreme_scales

_DAMPING = 0.1
"""Of the inputs' mean energy. Less fits the calibration data better, and other text worse."""
_CANDIDATES = 16
_SPREAD = (-1.25, 1.0)
"""Where the scales tried put the end of the range, in levels past a group's largest weight."""
_LEAF = 8


class Gptq:
    """For all matrices that read one input, whose second moments are `hessian`. Inputs with more energy go first."""

    def __init__(self, hessian: Tensor, group_size: int) -> None:
        energy = hessian.diagonal()
        inputs = torch.arange(len(energy), device=energy.device)
        groups = [group[energy[group].argsort(descending=True, stable=True)] for group in inputs.split(group_size)]
        self._group_size, self._groups = group_size, sorted(groups, key=lambda group: -float(energy[group].mean()))
        self._order = torch.cat(self._groups)
        self._feedback, self._costs = _factorize(hessian[self._order][:, self._order])

    def quantize(self, matrix: Tensor, bits: int) -> QuantizedWeight:
        # An input to a row, so that each step works on contiguous memory. Until it is rounded, a weight is all error.
        errors = matrix.T[self._order]
        levels, scales = torch.empty_like(errors, dtype=torch.int8), errors.new_empty(len(self._groups), len(matrix))
        start = 0
        for group in self._groups:
            own = slice(start, start + len(group))
            targets = errors[own].addmm(self._feedback[own, :start], errors[:start])
            chosen, step = _round_group(targets, errors[own], self._feedback[own, own], self._costs[own], bits)
            errors[own] -= chosen * step
            levels[own], scales[int(group[0]) // self._group_size], start = chosen, step, own.stop
        in_place = levels[self._order.argsort()]
        return QuantizedWeight.from_levels(in_place.T.cpu(), scales.T.cpu(), bits, self._group_size)

    def error_variances(self, matrix: Tensor) -> Tensor:
        """What `quantize` would leave in each output, up to a factor that depends only on the width."""
        return matrix.square() @ self._costs[self._order.argsort()]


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


def _factorize(hessian: Tensor) -> tuple[Tensor, Tensor]:
    """How much of each earlier input's error to add to an input before rounding it, and what its own error costs.

    With `hessian = L.T @ D @ L` and `L` unit lower triangular, those are `L - I` and `D` (Chee et al., 2023, show that
    this is GPTQ). One Cholesky factorization of the reversed matrix gives both, with no inverse.
    """
    factor = damped_cholesky(hessian.flip(0, 1), _DAMPING)
    return (factor / factor.diagonal()).flip(0, 1).T.tril(-1).contiguous(), factor.diagonal().flip(0).square()


def damped_cholesky(hessian: Tensor, damping: float) -> Tensor:
    """Damped by that share of the mean energy, or by more if rounding has left the matrix short of positive."""
    for share in (damping, 10 * damping, 100 * damping):
        damped = hessian.clone()
        damped.diagonal().add_(share * hessian.diagonal().mean() + 1e-20)
        factor, failed = torch.linalg.cholesky_ex(damped)
        if not failed:
            return factor
    raise NumericalError("The calibration data gives activations that are not finite.")
