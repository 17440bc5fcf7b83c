"""What the lossy passes that learn from calibration text have in common."""

import json
from collections.abc import Callable
from typing import Any

import torch

from infopt.calibration.context import Context, Record
from infopt.calibration.divergence import DIVERGENCES, Reference, split
from infopt.calibration.stream import Sequences, Stream, statistics_device
from infopt.ir import Program
from infopt.ir.analysis import bytes_per_step
from infopt.runtime.state.static import source_of
from infopt.support.hashing import content_key


class Study:
    """One pass's work on one program: its text, its cached results, and what it cost in the end."""

    def __init__(self, program: Program, context: Context) -> None:
        self.context = context
        self.text: Sequences
        self.text, self._held_out = split(context.calibration)
        settings = [context.calibration, context.seed, torch.__version__, statistics_device().type]
        settings += [source.digest for source in map(source_of, context.calibration) if source]
        self._key = content_key([program.digest(), json.dumps(settings)])

    def remember(self, topic: object, compute: Callable[[], bytes]) -> bytes:
        """The `repr` of `topic` must tell this result from the others."""
        return self.context.cache.remember(content_key([self._key, repr(topic)]), compute)

    def remember_json(self, topic: object, compute: Callable[[], Any]) -> Any:
        return json.loads(self.remember(topic, lambda: json.dumps(compute()).encode()))

    def costs(self, before: Program, after: Program) -> Record:
        """What a removal saved, as a share of the weights that a token reads, and what has been lost so far."""
        saved = 1 - bytes_per_step(after, after.main) / bytes_per_step(before, before.main)
        return {"bytes_saved": round(saved, 4), DIVERGENCES[after.task]: self.divergence(after)}

    def divergence(self, program: Program) -> float:
        """From the program that the compilation began with, on text that was not learned from."""
        with self.context.progress.working("Measuring the loss"):
            reference = Reference(self.context.original, self._held_out)
            return float(f"{reference.divergence(Stream(program, self._held_out)):.3g}")
