"""Sums of `x.T @ x`. The result is symmetric, so only the blocks on and above the diagonal are computed."""

from torch import Tensor

_STRIP = 256


def add_outer_products(total: Tensor, x: Tensor) -> None:
    for start in range(0, len(total), _STRIP):
        total[start : start + _STRIP, start:].addmm_(x[:, start : start + _STRIP].T, x[:, start:])


def mirrored(total: Tensor) -> Tensor:
    """The whole sum, made in place."""
    return total.triu_().add_(total.triu(1).T)
