"""The second moments of a matrix's inputs, which are the Hessian of its rounding error."""

import torch
from torch import Tensor

from infopt.calibration.moments import add_outer_products, mirrored


def second_moments(batches: list[Tensor]) -> Tensor:
    """A mean of `x.T @ x` over tokens, by their `token_weights`."""
    width = batches[0].shape[1]
    total, weights = batches[0].new_zeros(width, width), token_weights(batches)
    for x, own in zip(batches, weights, strict=True):
        add_outer_products(total, x * own.sqrt()[:, None])
    return mirrored(total).div_(torch.cat(weights).sum())


def token_weights(batches: list[Tensor]) -> list[Tensor]:
    """A few tokens have far larger activations than the rest, and would be fitted at their expense.

    So each is weighted by the inverse of its norm, taken with the channels partly evened out, as they will be.
    """
    spread = torch.stack([x.square().sum(0) for x in batches]).sum(0).sqrt()
    norms = [(x.square() @ (1 / (spread + 1e-20))).sqrt() for x in batches]
    floor = 0.1 * torch.cat(norms).median() + 1e-10
    return [1 / norm.clamp(min=floor) for norm in norms]
