"""Estimates the KL divergence that taking away each head, neuron or sublayer alone would cause, from one backward pass.

It is the Fisher information of a gate on that part (Kwon et al., 2022).
"""

from collections.abc import Mapping

import torch
from torch import Tensor, fx

from infopt.calibration.gradients import backpropagate, gradient_batches
from infopt.calibration.stream import first_tokens
from infopt.calibration.study import Study
from infopt.ir import Program

_TOKENS = 4096


class Importance:
    """Of a value whose columns come in parts of `size`.

    Where it `is_centred`, a part's mean stays behind, as it does when a repair moves it into a bias.
    """

    def __init__(self, size: int, is_centred: bool) -> None:
        self.size, self.is_centred = size, is_centred
        self._squares = self._sum = torch.zeros(())
        self._tokens = self._later_tokens = 0

    @property
    def sensitivities(self) -> Tensor:
        return self._squares / (2 * self._tokens)

    @property
    def remainder(self) -> Tensor:
        """What stays behind. First tokens, being attention sinks, are too unlike the rest to count."""
        return self._sum * (self.is_centred / max(self._later_tokens, 1))

    def add(self, value: Tensor, gradient: Tensor, positions: Tensor) -> None:
        later = value[positions > 0]
        self._sum, self._later_tokens = self._sum + later.sum(0), self._later_tokens + len(later)
        changes = ((value - self.remainder) * gradient).unflatten(1, (-1, self.size)).sum(2)
        self._squares, self._tokens = self._squares + changes.square().sum(0), self._tokens + len(value)


def estimate(program: Program, sizes: Mapping[fx.Node, int], centred: bool, study: Study) -> dict[fx.Node, Importance]:
    found = {node: Importance(size, centred) for node, size in sizes.items()}
    batches = study.context.progress.track(gradient_batches(first_tokens(study.text, _TOKENS)), "Measuring importance")
    backpropagate(program, batches, found, lambda node, *seen: found[node].add(*seen), study.context.seed)
    return found
