"""The figures in an encoder's report: its agreement with the program that a compile began with, and its speed."""

import logging
from collections.abc import Callable, Sequence

import torch

from infopt.artifact.text_files import TextFiles
from infopt.calibration.data import bundled_lines
from infopt.calibration.encoder_texts import groups, random_ids, sentences
from infopt.calibration.stream import Stream
from infopt.compile.pipeline.run import Run
from infopt.compile.report.contents import CompileReport
from infopt.ir import Program
from infopt.ir.analysis import signature
from infopt.measure.agreement import Agreement, agreement, texts_per_second
from infopt.runtime.encoding.inputs import EncoderInputs, Input
from infopt.runtime.model import Model

_log = logging.getLogger("infopt")

LOW_AGREEMENT = 0.95
"""The budget of `fast`, the loosest preset."""
_FEWEST_TEXTS, _TIMED_TEXTS, _ROUNDS = 20, 40, 5


class EncoderEvaluator:
    """It measures on the `held_out` texts, or if those are too few, on the sentences of the bundled passages."""

    def __init__(self, original: Program, text: TextFiles, held_out: Sequence[Input] = ()) -> None:
        self._task, sizes = original.task, signature(original)
        if len(held_out) < _FEWEST_TEXTS:
            held_out = sentences(bundled_lines(__package__, "passages.txt")) if text.tokenizer else random_ids(sizes, 1)
        inputs = EncoderInputs(text, sizes)
        inputs.rules = inputs.rules.model_copy(update={"pools_prompt": True})  # As a `Stream` does.
        self._groups = groups(held_out, inputs, self._task)
        streams = (Stream(original, [each.ids for each in group]) for group in self._groups)
        self._expected = [torch.cat(stream.logits()).cpu().numpy() for stream in streams]

    def agreement(self, model: Model) -> Agreement:
        return agreement(self._task, list(map(model.encoder(self._task).run, self._groups)), self._expected)

    def speeds(self, models: Sequence[Model]) -> list[float]:
        """In texts a second."""
        texts = [each for group in self._groups for each in group][:_TIMED_TEXTS]
        return texts_per_second([model.encoder(self._task) for model in models], texts, _ROUNDS)

    def with_rows(
        self, report: CompileReport, start: Run, run: Run, build: Callable[[Program], Model]
    ) -> CompileReport:
        """Measures the first and last programs, and any that `run` kept."""
        first, rows = len(start.reports), list(report.rows)
        programs = {**(run.earlier or {}), first: start.program, len(run.reports): run.program}
        models = {count - first: build(program) for count, program in programs.items()}
        for (row, model), speed in zip(models.items(), self.speeds([*models.values()]), strict=True):
            figures = {"agreement": self.agreement(model).mean, "texts_per_second": speed}
            rows[row] = rows[row].model_copy(update=figures)
        return report.model_copy(update={"rows": rows})


def warn_if_low(measure: str, mean: float) -> None:
    if mean < LOW_AGREEMENT:
        _log.warning(
            "The compiled model has a %s of only %.3f with its source, so search results will change. Remove less, use "
            "more bits or --calibration, or let --passes auto choose.",
            *(measure, mean),
        )
