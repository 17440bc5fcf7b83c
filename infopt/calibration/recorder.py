"""Generates in batches, and records the model's hidden state and top tokens at each position."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from infopt.runtime.decoding.options import GenerationOptions
from infopt.runtime.executor import Floats, Result
from infopt.runtime.model import Model
from infopt.runtime.request import Request
from infopt.support.hashing import content_key

RECORDED_TOP_K = 16
_BATCH = 16


@dataclass(frozen=True)
class Transcript:
    """A row for each token chosen, an EOS included. Runs of consecutive tokens lie end to end."""

    places: NDArray[np.int32]
    """How many rows of the same run come before."""
    tokens: NDArray[np.int32]
    hidden: NDArray[np.float16]
    """The last hidden state, from which the token was chosen."""
    top_ids: NDArray[np.int32]
    """The likeliest tokens there, in falling order."""
    logits: NDArray[np.float16]
    """Those of `top_ids`, minus the greatest."""

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        return cls(*map(np.concatenate, zip(*(vars(part).values() for part in parts), strict=True)))

    def probabilities(self, temperature: float) -> Floats:
        """Of `top_ids`, normalized over those tokens."""
        weights = np.exp(self.logits.astype(np.float32) / temperature)
        return weights / weights.sum(1, keepdims=True)


class Recording(Request):
    def __init__(self, prompt: list[int], options: GenerationOptions, context: int) -> None:
        super().__init__(prompt, options, None, context)
        self._rows: list[tuple[Any, ...]] = []

    def advance(self, result: Result, row: int) -> int:
        assert result.token_ids is not None
        token, logits = super().advance(result, row), result.logits[row, :RECORDED_TOP_K]
        top_ids, place = result.token_ids[row, :RECORDED_TOP_K].astype(np.int32), np.int32(len(self._rows))
        self._rows.append((place, np.int32(token), _narrow(self.hidden), top_ids, _narrow(logits - logits[0])))
        return token

    def take(self) -> list[Transcript]:
        """The run of tokens since the last call, if there are any."""
        rows, self._rows = self._rows, []
        return [Transcript(*map(np.stack, zip(*rows, strict=True)))] if rows else []


def _narrow(values: Floats) -> NDArray[np.float16]:
    limits = np.finfo(np.float16)
    return values.clip(limits.min, limits.max).astype(np.float16)


class Recorder:
    """It must be the model's only user."""

    def __init__(self, model: Model) -> None:
        self._engine, self._manifest = model.engine, model.engine.artifact.manifest
        self.tokenizer, self.signature = model.engine.inputs.tokenizer, self._manifest.signature
        self.running: list[Recording] = []

    @property
    def key(self) -> str:
        """Stands for all that the model's output depends on."""
        return content_key(
            [self._manifest.model_dump_json(include={"files", "generation", "special_tokens", "backend"})]
        )

    @property
    def has_room(self) -> bool:
        return len(self.running) < _BATCH

    def submit(self, prompt: list[int], new_tokens: int, temperature: float, top_k: int, seed: int) -> Recording:
        """`top_k` is from `RECORDED_TOP_K` to `MAX_TOP_K`. Of a long prompt, the end is kept."""
        given: dict[str, Any] = {"max_new_tokens": new_tokens, "temperature": temperature, "top_k": top_k, "seed": seed}
        given["eos_token_id"] = self._engine.inputs.defaults.get("eos_token_id", ())
        options, context = GenerationOptions(**given, speculate=False), self._engine.inputs.max_context
        recording = Recording(prompt[-max(context - new_tokens, context // 2) :], options, context)
        self.running.append(recording)
        self._engine.submit(recording)
        return recording

    def step(self) -> list[Recording]:
        """Take one step, and return the recordings that it finished."""
        self._engine.step()
        self._engine.drop_prefixes(keep=1)  # Only the next turn of a chat has a prefix to reuse.
        if error := next((each.error for each in self.running if each.error), None):
            raise error
        finished = [each for each in self.running if each.finish_reason]
        self.running = [each for each in self.running if not each.finish_reason]
        return finished
