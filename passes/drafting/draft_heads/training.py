"""Fits the network for a given time, in stages whose results are cached so that an interrupted compile resumes."""

import io
import math
import time
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from infopt.calibration.context import Context
from infopt.errors import NumericalError
from infopt.support.hashing import content_key

from .examples import Examples
from .network import Network

_BATCH = 512
_RATE, _WARM_UP = 3e-3, 0.04
_STATE_WEIGHT = 30
"""Of the next state's squared error, beside the cross-entropy. A state says far more than a few probabilities do."""
_OTHERS = 1 / 16
"""The share of the tokens that no example in a batch wants which its softmax includes anyway."""
_MOST_EPOCHS, _LEAST_STEPS = 12, 200
_STAGE_SECONDS = 120


def train(examples: Examples, rows: Tensor, seconds: float, stages: int, context: Context, key: str) -> Network:
    trainer = _Trainer(examples, rows, context.seed)
    for stage in context.progress.track(range(stages), "Training the draft head"):
        work = partial(trainer.run, seconds, stage / stages, (stage + 1) / stages)
        trainer.restore(context.cache.remember(content_key([key, f"{stage} of {stages}"]), work))
    return trainer.network.requires_grad_(False)


def count_stages(seconds: float) -> int:
    return math.ceil(seconds / _STAGE_SECONDS)


class _Trainer:
    def __init__(self, examples: Examples, rows: Tensor, seed: int) -> None:
        self.network = Network(examples, seed).to(rows.device)
        self._examples, self._rows, self._seed, self._steps = examples, rows, seed, 0
        self._batches = math.ceil(len(rows) / _BATCH)
        parameters = list(self.network.parameters())
        groups = [
            {"params": [each for each in parameters if each.ndim == ndim], "weight_decay": decay}
            for ndim, decay in ((1, 0), (2, 0.1))
        ]
        self._optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.98), fused=True)
        wanted = torch.bincount(examples.top_ids[examples.shares > 0], minlength=len(examples.vocabulary))
        self._log_chances = (1 - (1 - _OTHERS) * (-wanted / self._batches).exp()).log()
        """That each token is in a batch's softmax."""

    def run(self, seconds: float, begin: float, end: float) -> bytes:
        """Go from one share of the whole training to another, by the clock unless the epochs run out first."""
        start, most_steps = time.perf_counter(), max(_MOST_EPOCHS * self._batches, _LEAST_STEPS)
        batches: list[Tensor] = []
        while (done := max(begin + (time.perf_counter() - start) / seconds, self._steps / most_steps)) < end:
            for group in self._optimizer.param_groups:
                group["lr"] = _RATE * min(done / _WARM_UP, 1 - done)
            if not batches:
                batches = self._rest_of_epoch()
            self._optimizer.zero_grad()
            with torch.enable_grad():
                self._loss(batches.pop(0)).backward()
            self._optimizer.step()
            self._steps += 1
        if not all(each.isfinite().all() for each in self.network.parameters()):
            raise NumericalError("Training the draft head diverged. Try another seed.")
        torch.save([self._steps, self.network.state_dict(), self._optimizer.state_dict()], saved := io.BytesIO())
        return saved.getvalue()

    def restore(self, saved: bytes) -> None:
        self._steps, network, optimizer = torch.load(io.BytesIO(saved), self._rows.device, weights_only=True)
        self.network.load_state_dict(network)
        self._optimizer.load_state_dict(optimizer)

    def _rest_of_epoch(self) -> list[Tensor]:
        epoch, batch = divmod(self._steps, self._batches)
        order = torch.randperm(len(self._rows), generator=torch.Generator().manual_seed(self._seed + epoch))
        return list(self._rows[order].tensor_split(self._batches)[batch:])

    def _loss(self, rows: Tensor) -> Tensor:
        """The softmax is over a sample of the vocabulary, corrected for each token's chance (Jean et al., 2015)."""
        examples = self._examples
        states, top_ids, shares = (
            self.network(*examples.inputs(rows)),
            examples.top_ids[rows + 1],
            examples.shares[rows + 1],
        )
        draws = torch.rand(len(self._log_chances), generator=torch.Generator().manual_seed(self._steps))
        is_sampled = (draws < _OTHERS).to(rows.device)
        is_sampled[0] = is_sampled[top_ids[shares > 0]] = True  # Column 0 ensures that every top id maps to a column.
        logits = functional.linear(states, examples.output_weight[is_sampled], self.network.logit_bias[is_sampled])
        for op, given in examples.finishing:
            logits = op(logits, **given)
        logits = logits - self._log_chances[is_sampled]
        surprises = -logits.log_softmax(1).gather(1, (is_sampled.cumsum(0) - 1)[top_ids])
        error = functional.mse_loss(states, examples.states[rows + 1].float())
        return (shares * surprises).sum(1).mean() + _STATE_WEIGHT * error
