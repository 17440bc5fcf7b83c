"""The model's text as the head sees it: hidden states and embeddings in bases where they are easy to learn from."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from infopt.calibration.recorder import Transcript
from infopt.calibration.stream import statistics_device
from infopt.ir import Program, ops

from .shared_ends import finishing_ops, output_layer, token_lookup

TEMPERATURE = 0.5
"""Of the predictions that are learned. The likeliest token matters most, whether decoding is greedy or not."""
EPS = 1e-6
_LEAST_SHARE = 0.02
_BASIS_ROWS = 16_384


@dataclass(frozen=True)
class Basis:
    """Principal components, shrunk halfway to equal variance, which is 1 on average. Whole whitening learns noise."""

    mean: Tensor
    into: Tensor
    back: Tensor

    @classmethod
    def fit(cls, rows: Tensor) -> Self:
        rows = rows[:: 1 + len(rows) // _BASIS_ROWS].to(statistics_device()).float()
        variances, axes = torch.linalg.eigh(rows.T.cov())
        variances = variances.clamp(min=1e-6 * float(variances.mean()) + 1e-20)
        scales = (variances + 0.05 * variances.median()) ** 0.25
        scales *= (variances / scales.square()).mean().sqrt()
        return cls(rows.mean(0), axes / scales, (axes * scales).T)

    def of(self, rows: Tensor) -> Tensor:
        """As float16, a few rows at a time."""
        result = torch.empty_like(rows, dtype=torch.float16, device=self.mean.device)
        for part, place in zip(rows.split(4096), result.split(4096), strict=True):
            place.copy_((part.to(self.mean) - self.mean) @ self.into)
        return result


class Examples:
    """Row `i` of the text is an example if the next continues it: its state and token should give the next state."""

    def __init__(self, program: Program, text: Transcript, size: int) -> None:
        device, top_ids = statistics_device(), torch.from_numpy(text.top_ids).long()
        mass = np.bincount(text.top_ids.ravel(), text.probabilities(1).ravel())
        self.vocabulary = torch.from_numpy(np.argsort(-mass, kind="stable")[:size].copy())
        """The `size` tokens that the model expected most."""
        self.rows = torch.from_numpy(np.flatnonzero(text.places) - 1).to(device)

        hidden = torch.from_numpy(text.hidden)
        self.state_basis = Basis.fit(hidden)
        self.states = self.state_basis.of(hidden)

        seen, which = torch.from_numpy(text.tokens).long().unique(return_inverse=True)
        embedded = ops.embedding(seen, **program.resolve(token_lookup(program))).to(device)
        embedded = functional.rms_norm(embedded, embedded.shape[1:], eps=EPS)
        self._which = which.to(device)
        self.token_basis = Basis.fit(torch.cat([embedded, embedded[self._which[:: 1 + len(which) // len(seen)]]]))
        self._embedded = self.token_basis.of(embedded)

        indexes = torch.full((len(mass),), -1).index_copy_(0, self.vocabulary, torch.arange(len(self.vocabulary)))
        shares = torch.from_numpy(text.probabilities(TEMPERATURE))
        self.shares = (shares * (shares > _LEAST_SHARE) * (indexes[top_ids] >= 0)).to(device)
        self.top_ids = indexes[top_ids].clamp(min=0).to(device)
        """As indexes into `vocabulary`. Those outside it have a share of 0."""

        weight, bias = (each.to(device) for each in output_layer(program, self.vocabulary, hidden.shape[1]))
        self.finishing = finishing_ops(program)
        if not self.finishing:
            weight -= weight.mean(0)  # What all tokens share changes no probability.
        self.output_weight, self.output_bias = weight @ self.state_basis.back.T, bias + weight @ self.state_basis.mean

    def inputs(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        return self.states[rows].float(), self._embedded[self._which[rows]].float()
