"""A step of a few tokens costs little more than a step of one, so good guesses at the next tokens are speed.

This adds a small graph that predicts the next hidden state from the last one and the token just chosen, and so can be
applied repeatedly (Hydra, Ankner et al., 2024; EAGLE, Li et al., 2024). Its logits cover the commonest tokens only
(FR-Spec, Zhao et al., 2025). The model writes a `corpus`, which gives `examples` for `training` the `network` that
becomes the `graph`, and a table of `phrases`. A head that others trained can be `imported` instead.
"""

import logging
import time

import numpy as np
import torch
from pydantic import ConfigDict, Field, ValidationInfo, field_validator
from torch import Tensor

from infopt.artifact.manifest import Source
from infopt.calibration.context import Context, Record
from infopt.calibration.recorder import Transcript
from infopt.calibration.stream import statistics_device
from infopt.compile.pipeline.base import Choice, Limits, Pass, Stage
from infopt.errors import UsageError
from infopt.ir import Program, head
from infopt.ir.outline import Change, Effort
from infopt.runtime.speculation.head import HEAD
from infopt.support.hashing import content_key

from .corpus import write_corpus
from .examples import TEMPERATURE, Examples
from .graph import head_bytes, head_graph
from .imported import OWN, MultiTokenLayer, import_head, open_head, require_whole_cache
from .phrases import count_phrases
from .training import count_stages, train

_log = logging.getLogger("infopt")

_WRITING = {"cpu": 0.65, "cuda": 0.85}
"""The share of the time in which the model writes, by the device that training has."""
_FINISHING = 0.02
_LEAST_EXAMPLES, _SAMPLE = 32, 4096
_LEAST_CONTEXT = 8
_POOR = 0.2
_LEAST_MINUTES, _SPARE_MINUTES = 8, 3
"""What is worth starting on, and what a search needs afterwards to measure the result."""


class DraftHeads(Pass):
    """Train or import a small head to draft tokens for speculation. The output is unchanged."""

    name = "draft-heads"
    stage = Stage.DRAFTING

    model_config = ConfigDict(serialize_by_alias=True)

    source: str | None = Field(default=None, alias="from", min_length=1)
    """A head to import instead: the folder or Hub id of an EAGLE-3 or Medusa one, or `model` for its own MTP layer."""
    minutes: float = Field(default=20, gt=0, le=24 * 60)
    """The time to spend on writing and training."""
    vocabulary: int = Field(default=None, ge=16, validate_default=True)
    """How many of the commonest tokens the head can guess: 8192, or 32768 if imported. More make each guess slower."""

    @field_validator("vocabulary", mode="before")
    @classmethod
    def _resolve_vocabulary(cls, vocabulary: object, others: ValidationInfo) -> object:
        return (32_768 if others.data.get("source") else 8192) if vocabulary is None else vocabulary

    def check(self, program: Program) -> None:
        if program.max_context < _LEAST_CONTEXT:
            raise UsageError(f"The pass 'draft-heads' needs a context of {_LEAST_CONTEXT} tokens or more.")
        if self.source and self.source != OWN:
            open_head(self.source).check(program)
        elif self.source:
            require_whole_cache(program)

    def check_source(self, source: Source) -> None:
        if self.source == OWN:
            MultiTokenLayer(source)

    def foresee(self, program: Program) -> Change | None:
        return None if self.source else self._trained_change(program)

    def _trained_change(self, program: Program) -> Change:
        tokens, hidden = program.resolve(head(program.main))["weight"].shape
        size = head_bytes(hidden, min(self.vocabulary, tokens))
        return Change(added_bytes=size, calibrates=True, effort=Effort(seconds=60 * self.minutes))

    @classmethod
    def choices(cls, program: Program, context: Context, limits: Limits) -> list[Choice]:
        if (minutes := int(min(cls().minutes, limits.minutes - _SPARE_MINUTES))) < _LEAST_MINUTES:
            raise UsageError(
                f"It needs {_LEAST_MINUTES + _SPARE_MINUTES} minutes, and {max(limits.minutes, 0):.0f} were left. "
                "It can be added to the artifact."
            )
        step = cls(minutes=minutes)
        return [Choice(step, 0, step._trained_change(program))]

    def run(self, program: Program, context: Context) -> Record:
        if self.source is None:
            return self._train(program, context)
        imported = MultiTokenLayer(context.source) if self.source == OWN else open_head(self.source)
        accuracy = import_head(program, imported, self.vocabulary, context)
        if accuracy < _POOR:
            _log.warning("The draft head guesses only %.0f%% of tokens. Was it trained for this model?", 100 * accuracy)
        return {"kind": imported.kind, "accuracy": round(accuracy, 3)}

    def _train(self, program: Program, context: Context) -> Record:
        budget, device = 60 * self.minutes, statistics_device().type
        text, spent = write_corpus(program, _WRITING[device] * budget, context)
        if (count := np.count_nonzero(text.places)) < _LEAST_EXAMPLES:
            raise UsageError(
                f"With minutes={self.minutes:g}, 'draft-heads' has only {count} tokens to learn from. Allow it more."
            )

        start, examples = time.perf_counter(), Examples(program, text, self.vocabulary)
        rows, held_out = examples.rows.tensor_split([-min(_SAMPLE, len(examples.rows) // 16)])
        planned = (1 - _WRITING[device] - _FINISHING) * budget
        seconds = max((1 - _FINISHING) * budget - spent - (time.perf_counter() - start), planned / 2)
        key = content_key([program.digest(), text.hidden.data, text.tokens.data, repr([self, context.seed, device])])
        network = train(examples, rows, seconds, count_stages(planned), context, key)

        with context.progress.working("Quantizing the draft head"):
            sample = _inputs(text, rows[:: 1 + len(rows) // (2 * _SAMPLE)])
            program.graphs[HEAD] = head_graph(program, network, examples, *sample)
            program.draft_tables = count_phrases(text, examples.vocabulary.int().numpy(), TEMPERATURE)
        ids, states = _inputs(text, held_out)
        guesses = examples.vocabulary[program.run(ids, graph=HEAD, states=states)[1].argmax(1)]
        accuracy = float((guesses.numpy() == text.top_ids[held_out.cpu().numpy() + 1, 0]).mean())
        if accuracy < _POOR:
            _log.warning("The draft head guesses only %.0f%% of tokens. Give it more minutes.", 100 * accuracy)
        return {
            "tokens": len(text.tokens),
            "accuracy": round(accuracy, 3),
            "contexts": len(program.draft_tables.contexts),
            "trained_on": device,
        }


def _inputs(text: Transcript, rows: Tensor) -> tuple[Tensor, Tensor]:
    return torch.from_numpy(text.tokens)[rows.cpu()].long(), torch.from_numpy(text.hidden)[rows.cpu()].float()
