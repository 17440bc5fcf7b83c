"""How far one program's predictions are from another's, on calibration text."""

import torch
from torch import Tensor
from torch.nn import functional

from infopt.calibration.stream import Sequences, Stream, first_tokens
from infopt.ir import Program
from infopt.ir.signature import ENCODER_TASKS, Task

_HELD_OUT_SHARE, _HELD_OUT_TOKENS = 0.08, 1024
_ROWS = 64
"""Logits are compared this many rows at a time, since a row may take a megabyte."""


DIVERGENCES = {"generate": "kl", "transcribe": "kl", "embed": "cosine_distance", "rerank": "half_squared_error"}
"""What a `Reference` measures for each task. An encoder's is the KL divergence of unit Gaussians at its results."""


def compared(logits: Tensor, task: Task) -> Tensor:
    """What counts of them: log probabilities, an embedding's direction, or scores as they are."""
    if task not in ENCODER_TASKS:
        return logits.log_softmax(-1)
    return functional.normalize(logits) if task == "embed" else logits


class Reference:
    """A program's predictions after each token, or an encoder's for each text. Memory holds all of their logits."""

    def __init__(self, program: Program, sequences: Sequences) -> None:
        self._task = program.task
        self._expected = [compared(logits, self._task) for logits in Stream(program, sequences).logits()]

    def divergence(self, stream: Stream) -> float:
        """The mean KL divergence, in nats, of a stream of the same sequences."""
        pairs = zip(stream.logits(), self._expected, strict=True)
        pieces = (piece for x, y in pairs for piece in zip(x.split(_ROWS), y.split(_ROWS), strict=True))
        sums = [self._total(compared(x, self._task), y) for x, y in pieces]
        return max(float(torch.stack(sums).sum()) / sum(map(len, self._expected)), 0)

    def _total(self, found: Tensor, expected: Tensor) -> Tensor:
        if self._task not in ENCODER_TASKS:
            return functional.kl_div(found, expected, reduction="sum", log_target=True)
        return (found - expected).square().sum() / 2


def split(sequences: Sequences) -> tuple[Sequences, Sequences]:
    """Text to learn from, and text to check on. Only a single token has to serve as both."""
    if len(sequences) == 1 and (half := len(sequences[0]) // 2):
        return [sequences[0][:-half]], [sequences[0][-half:]]
    cut = len(sequences) - max(1, round(_HELD_OUT_SHARE * len(sequences)))
    return sequences[: cut or 1], first_tokens(sequences[cut:], _HELD_OUT_TOKENS)
