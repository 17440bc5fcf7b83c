"""The second moments of a matrix's inputs, which are the Hessian of its rounding error."""

from dataclasses import dataclass
from math import ceil

import torch
from torch import Tensor

from infopt.calibration.moments import add_outer_products, mirrored
from infopt.errors import NumericalError
from infopt.ir.weights.packing import round_up

_WIDEST_WHOLE, _WIDEST_BLOCK = 3072, 2048
"""Up to the first, an input is one block, since cutting it saves little time and leaves a few percent more error."""
_WIDEST_GROUP = 256
_LEAST_DAMPING, _DAMPING_PER_RATIO = 0.1, 1.5
"""The second is for each unit of a block's inputs over the tokens, which is how noisy its estimate is."""


@dataclass(frozen=True)
class Hessian:
    """Only blocks along the diagonal are kept.

    That makes time and memory linear in a matrix's inputs. It rounds about as well, since calibration text has too few
    tokens to estimate a much wider block.
    """

    blocks: list[Tensor]
    damping: float = _LEAST_DAMPING
    """Of the inputs' mean energy. Less fits the calibration data better, and other text worse."""

    @property
    def sizes(self) -> list[int]:
        return [len(block) for block in self.blocks]


def second_moments(batches: list[Tensor]) -> Hessian:
    """A mean of `x.T @ x` over tokens, by their `token_weights`."""
    weights = token_weights(batches)
    blocks, total = weighted_sums(batches, weights), torch.cat(weights).sum()
    noise = len(blocks[0]) / sum(map(len, batches))
    return Hessian([block.div_(total) for block in blocks], max(_LEAST_DAMPING, _DAMPING_PER_RATIO * noise))


def block_sizes(inputs: int) -> list[int]:
    """They are about equal, and hold whole groups."""
    count = 1 if inputs <= _WIDEST_WHOLE else ceil(inputs / _WIDEST_BLOCK)
    size = round_up(ceil(inputs / count), _WIDEST_GROUP)
    return [min(size, inputs - start) for start in range(0, inputs, size)]


def weighted_sums(batches: list[Tensor], weights: list[Tensor]) -> list[Tensor]:
    """The blocks of a sum of `x.T @ x`."""
    sizes, sums = block_sizes(batches[0].shape[1]), []
    for parts in zip(*(x.split(sizes, 1) for x in batches), strict=True):
        total = parts[0].new_zeros(parts[0].shape[1], parts[0].shape[1])
        for x, own in zip(parts, weights, strict=True):
            add_outer_products(total, x * own.sqrt()[:, None])
        sums.append(mirrored(total))
    return sums


def token_weights(batches: list[Tensor]) -> list[Tensor]:
    """A few tokens have far larger activations than the rest, and would be fitted at their expense.

    So each is weighted by the inverse of its norm, taken with the channels partly evened out, as they will be.
    """
    spread = torch.stack([x.square().sum(0) for x in batches]).sum(0).sqrt()
    norms = [(x.square() @ (1 / (spread + 1e-20))).sqrt() for x in batches]
    floor = 0.1 * torch.cat(norms).median() + 1e-10
    return [1 / norm.clamp(min=floor) for norm in norms]


def damped_cholesky(block: Tensor, damping: float) -> Tensor:
    """Damped by that share of the mean energy, or by more if rounding has left the matrix short of positive."""
    for share in (damping, 10 * damping, 100 * damping):
        damped = block.clone()
        damped.diagonal().add_(share * block.diagonal().mean() + 1e-20)
        factor, failed = torch.linalg.cholesky_ex(damped)
        if not failed:
            return factor
    raise NumericalError("The calibration data gives activations that are not finite.")
