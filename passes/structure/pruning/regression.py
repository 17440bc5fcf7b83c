"""Weighted least squares with an intercept, over batches of tokens."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from infopt.calibration.moments import add_outer_products, mirrored
from infopt.errors import NumericalError

_RIDGES = (0.01, 0.1, 1.0, 10.0)
"""As shares of an input's energy."""
_HELD_OUT = 4
"""One batch in this many chooses the ridge."""


@dataclass(frozen=True)
class _Moments:
    gram: Tensor
    cross: Tensor

    @classmethod
    def of(cls, batches: list[tuple[Tensor, Tensor, Tensor]], x_mean: Tensor, y_mean: Tensor) -> Self:
        gram, cross = x_mean.new_zeros(len(x_mean), len(x_mean)), x_mean.new_zeros(len(x_mean), len(y_mean))
        for x, y, shares in batches:
            roots = shares.sqrt()[:, None]
            add_outer_products(gram, x := (x - x_mean).mul_(roots))
            cross.addmm_(x.T, (y - y_mean).mul_(roots))
        return cls(mirrored(gram), cross)

    def solve(self, ridge: float) -> Tensor:
        damped, energy = self.gram.clone(), self.gram.diagonal()
        damped.diagonal().add_(ridge * (energy + energy.median() + 1e-4 * energy.mean()) / 2 + 1e-20)
        factor, failed = torch.linalg.cholesky_ex(damped)
        if failed:
            raise NumericalError("The calibration data gives activations that are not finite.")
        return torch.cholesky_solve(self.cross, factor)

    def loss(self, solution: Tensor) -> float:
        """Up to a constant."""
        return float((solution * (self.gram @ solution - 2 * self.cross)).sum())


def fit_matrix(inputs: list[Tensor], targets: list[Tensor], shares: list[Tensor]) -> tuple[Tensor, Tensor]:
    """The weight `[outputs, inputs]` and the bias of a linear."""
    means, batches = (_mean(inputs, shares), _mean(targets, shares)), list(zip(inputs, targets, shares, strict=True))
    held_out = _Moments.of(batches[::_HELD_OUT], *means)
    rest = _Moments.of([batch for number, batch in enumerate(batches) if number % _HELD_OUT], *means)
    ridge = min(reversed(_RIDGES), key=lambda each: held_out.loss(rest.solve(each)))
    solution = _Moments(held_out.gram + rest.gram, held_out.cross + rest.cross).solve(ridge)
    return solution.T, means[1] - means[0] @ solution


def fit_columns(inputs: list[Tensor], targets: list[Tensor], shares: list[Tensor]) -> tuple[Tensor, Tensor]:
    """A gain and a bias for each column."""
    x_mean, y_mean = _mean(inputs, shares), _mean(targets, shares)
    variance = _mean([(x - x_mean).square() for x in inputs], shares)
    covariance = _mean([(x - x_mean) * y for x, y in zip(inputs, targets, strict=True)], shares)
    gain = covariance / (variance + _RIDGES[0])
    return gain, y_mean - x_mean * gain


def _mean(batches: list[Tensor], shares: list[Tensor]) -> Tensor:
    return torch.stack([share @ x for x, share in zip(batches, shares, strict=True)]).sum(0) / torch.cat(shares).sum()
