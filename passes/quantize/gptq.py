"""Rounds a matrix one input at a time, and moves the inputs still to come so as to cancel each rounding error.

This is GPTQ (Frantar et al., 2022), with inputs taken in order of falling energy and scales fixed beforehand.
"""

import torch
from torch import Tensor
from torch.nn import functional

from infopt.errors import NumericalError
from infopt.ir import QuantizedWeight

from .rounding import extreme_scales, to_levels

_DAMPING = 0.01
"""Of the inputs' mean energy. It keeps the solution sane in directions that the calibration data barely has."""
_LEAF = 8
_SEARCH_ELEMENTS = 2**18


class Gptq:
    """For all matrices that read one input, whose second moments are `hessian`."""

    def __init__(self, hessian: Tensor) -> None:
        self._energy = hessian.diagonal() + _DAMPING * hessian.diagonal().mean() + 1e-20
        self._order = self._energy.argsort(descending=True, stable=True)
        self._feedback = _feedback(hessian[self._order][:, self._order])

    def quantize(self, matrix: Tensor, bits: int, group_size: int) -> QuantizedWeight:
        rows = max(1, _SEARCH_ELEMENTS // matrix.shape[1])
        scales = torch.cat([_search_scales(part, self._energy, bits, group_size) for part in matrix.split(rows)])
        original = matrix.T[self._order]  # An input to a row, so that each step reads and writes contiguous memory.
        steps = scales.T.contiguous()
        inverses = torch.where(steps == 0, 0, 1 / steps)
        groups, half = (self._order // group_size).tolist(), 2 ** (bits - 1)
        targets, errors = original.clone(), original

        def round_inputs(start: int, stop: int) -> None:
            """By halves, so that nearly all of the work is matrix products. A target is replaced by its level."""
            if stop - start > _LEAF:
                middle = (start + stop) // 2
                round_inputs(start, middle)
                targets[middle:stop].addmm_(self._feedback[middle:stop, start:middle], errors[start:middle])
                round_inputs(middle, stop)
                return
            for row in range(start, stop):
                target = targets[row].addmv_(errors[start:row].T, self._feedback[row, start:row])
                target.mul_(inverses[groups[row]]).round_().clamp_(-half, half - 1)
                errors[row].addcmul_(target, steps[groups[row]], value=-1)

        round_inputs(0, len(original))
        return QuantizedWeight.from_levels(targets.to(torch.int8)[self._order.argsort()].T, scales, bits, group_size)


def _feedback(hessian: Tensor) -> Tensor:
    """Row `i` says how much of each earlier input's error to add to input `i` before rounding it.

    With `hessian = L.T @ D @ L` and `L` unit lower triangular, that is `L` (Chee et al., 2023, show that this is GPTQ).
    One Cholesky factorization of the reversed matrix gives it, with no inverse.
    """
    reversed_, scale = hessian.flip(0, 1), hessian.diagonal().mean() + 1e-20
    for damping in (_DAMPING, 10 * _DAMPING, 100 * _DAMPING):
        factor, failed = torch.linalg.cholesky_ex(reversed_ + damping * scale * torch.eye(len(hessian)))
        if not failed:
            return (factor / factor.diagonal()).flip(0, 1).T.contiguous()
    raise NumericalError("The calibration data gives activations that are not finite.")


def _search_scales(matrix: Tensor, energy: Tensor, bits: int, group_size: int) -> Tensor:
    """For each group, the scale whose rounding errors, weighted by their inputs' energy, are least."""
    groups, weights = (
        functional.pad(x, (0, -len(energy) % group_size)).unflatten(-1, (-1, group_size)) for x in (matrix, energy)
    )
    reach = extreme_scales(groups, bits)
    candidates = torch.stack([(reach * share).half().float() for share in _shares(bits)])
    losses = [
        to_levels(groups, scales, bits).mul_(scales).sub_(groups).square_().mul_(weights).sum(-1)
        for scales in candidates
    ]
    return candidates[..., 0].gather(0, torch.stack(losses).min(0, keepdim=True).indices)[0]


def _shares(bits: int) -> list[float]:
    """Scales to try, as shares of the one that just reaches a group's largest weight. Finer levels clip less."""
    return [1 + step * 0.4 / 2**bits for step in range(-4, 4)]
