"""Text that the original model writes, with its predictions.

An 8-bit build writes a token in less time than a float32 pass would take to read it, and the hidden states come for
free. So no text is trained on twice. Each piece starts from a few calibration tokens, and so keeps to their subjects.
"""

import random
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from infopt.calibration.data import quick_model
from infopt.calibration.recorder import Recorder, Recording
from infopt.calibration.stream import Sequences, device_attributes, statistics_device
from infopt.calibration.study import Study
from infopt.ir.analysis import ancestors
from infopt.ir.ports import graph_outputs
from infopt.ir.program import operands
from infopt.runtime.executor import MAX_TOP_K

_START_TOKENS, _WRITTEN_TOKENS = 16, 368
_LESSON_TOKENS = 256
"""Pieces are put together until they have this many."""


@dataclass(frozen=True)
class Lesson:
    text: Sequences
    rows: Tensor
    """The tokens, counted through all of the text, after which the original's prediction is known."""
    probabilities: Tensor


class Teacher:
    def __init__(self, study: Study) -> None:
        self._study, self._finished = study, list[Recording]()

    @cached_property
    def _recorder(self) -> Recorder:
        return Recorder(quick_model(self._study.context))

    def lesson(self, seed: int) -> Lesson:
        text, rows, hidden, tokens = [], list[int](), [], 0
        generator = random.Random(f"{self._study.context.seed} {seed}")
        while tokens < _LESSON_TOKENS:
            recording = self._written(generator)
            hidden.append(recording.take()[0].hidden)
            text.append(recording.tokens[: recording.prompt_length - 1 + len(hidden[-1])])
            tokens += len(text[-1])
            rows += range(tokens - len(hidden[-1]), tokens)
        states = torch.from_numpy(np.concatenate(hidden)).to(statistics_device()).float()
        return Lesson(text, torch.tensor(rows, device=states.device), self._logits(states).softmax(-1))

    def _written(self, generator: random.Random) -> Recording:
        while not self._finished:
            while self._recorder.has_room:
                sequence = generator.choice(self._study.text)
                at = generator.randrange(max(len(sequence) - _START_TOKENS, 1))
                start = sequence[:1] + sequence[at + 1 : at + _START_TOKENS]
                self._recorder.submit(start, _WRITTEN_TOKENS, 1, MAX_TOP_K, generator.randrange(2**31))
            self._finished += self._recorder.step()
        return self._finished.pop()

    def _logits(self, states: Tensor) -> Tensor:
        original = self._study.context.original
        hidden, logits = graph_outputs(original.main).values()
        values = {hidden: states}
        for node in sorted(ancestors([logits], stop=[hidden])):
            assert callable(node.target)
            values[node] = node.target(*map(values.__getitem__, operands(node)), **device_attributes(original, node))
        return values[logits]
