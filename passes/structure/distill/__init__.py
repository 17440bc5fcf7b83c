"""A least-squares repair fits one linear at a time. Training can move them all towards what counts: the predictions.

This trains a low-rank update of each linear (LoRA, Hu et al., 2021) on the original model's logits (Hinton et al.,
2015), and then adds it to the weights, so it costs nothing at run time. The original writes `lessons`, on which the
`updates` are trained.
"""

import io
import logging
import time
from functools import partial

import torch
from pydantic import Field
from torch import nn
from torch.nn import functional

from infopt.calibration.context import Context, Record
from infopt.calibration.stream import Stream, statistics_device
from infopt.calibration.study import Study
from infopt.compile.pipeline.base import Pass, Stage
from infopt.errors import UsageError
from infopt.ir import Program
from infopt.ir.outline import Change, Effort
from infopt.ir.residual import left_alone

from .lessons import Teacher
from .updates import Updates

_log = logging.getLogger("infopt")

_STAGE_SECONDS = 120
"""How often the work is saved."""
_WARM_UP_TOKENS = 2000
_GRADIENT_NORM = 1e-3
"""So small that every step is scaled to it, and no odd piece of text counts for more than the others."""


class Distill(Pass):
    """After a pass that removes something, train the rest for a while to predict what the original did."""

    name = "distill"
    stage = Stage.RECOVERY

    minutes: float = Field(default=15, gt=0, le=24 * 60)
    """The time to spend on writing text and training."""

    def caveat(self, program: Program) -> str | None:
        return left_alone(program.main, self.name, "experts")

    def foresee(self, program: Program) -> Change:
        return Change(calibrates=True, effort=Effort(seconds=60 * self.minutes))

    def run(self, program: Program, context: Context) -> Record:
        if program.weights == context.original.weights:
            raise UsageError(
                f"The pass '{self.name}' has nothing to recover. Give it with skip-layers or a prune pass, "
                "in one compile of the source model."
            )
        study, seconds = Study(program, context), 60 * self.minutes
        trainer, stages = _Trainer(program, study, seconds), max(round(seconds / _STAGE_SECONDS), 1)
        topic = (self, context.original.digest())
        for stage in context.progress.track(range(1, stages + 1), "Distilling"):
            trainer.restore(study.remember((topic, stage), partial(trainer.run, stage / stages)))

        before, untrained = study.divergence(program), program.copy()
        trainer.updates.merge()
        if (after := study.divergence(program)) >= before:
            _log.warning("Distilling for minutes=%g did not help, so its updates were left out.", self.minutes)
            program.graphs, program.weights, after = untrained.graphs, untrained.weights, before
        return {"tokens": trainer.tokens, "kl_before": before, "kl": after, "trained_on": statistics_device().type}


class _Trainer:
    def __init__(self, program: Program, study: Study, seconds: float) -> None:
        self._program, self._teacher, self._budget = program, Teacher(study), seconds
        self.updates, self.tokens, self._spent = Updates(program, study), 0, 0.0
        self._optimizer = torch.optim.Adam(self.updates.parameter_groups(), betas=(0.9, 0.99), fused=True)

    def run(self, end: float) -> bytes:
        """Go on to that share of the time, and return the state there."""
        start = time.perf_counter() - self._spent
        while not self.tokens or self._spent < end * self._budget:
            lesson = self._teacher.lesson(seed=self.tokens)
            done = (time.perf_counter() - start) / self._budget
            self.tokens += len(lesson.rows)
            for group in self._optimizer.param_groups:
                group["lr"] = group["peak"] * max(min(self.tokens / _WARM_UP_TOKENS, 1 - done), 0)
            with torch.enable_grad():
                (logits,) = Stream(self._program, lesson.text, self.updates.tap).logits()
                functional.cross_entropy(logits[lesson.rows], lesson.probabilities).backward()
            nn.utils.clip_grad_norm_(self.updates.parameters(), _GRADIENT_NORM)
            self._optimizer.step()
            self._optimizer.zero_grad()
            self._spent = time.perf_counter() - start
        state = [self.tokens, self._spent, self.updates.state_dict(), self._optimizer.state_dict()]
        torch.save(state, saved := io.BytesIO())
        return saved.getvalue()

    def restore(self, saved: bytes) -> None:
        state = torch.load(io.BytesIO(saved), statistics_device(), weights_only=True)
        self.tokens, self._spent, updates, optimizer = state
        self.updates.load_state_dict(updates)
        self._optimizer.load_state_dict(optimizer)
