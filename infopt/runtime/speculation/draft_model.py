"""Proposes what a smaller model with the same vocabulary predicts (Leviathan et al., 2023; Chen et al., 2023)."""

import time
from typing import Self

from infopt.errors import NumericalError
from infopt.runtime.executor import MAX_STEP_TOKENS, Executor, Floats, Span, shared_length
from infopt.runtime.speculation.drafter import DRAFT_TOP_K, Drafter, Evidence, Path, Proposal, Target, top_predictions

_SLOT = 0
_PROBE_TOKENS = 32


class DraftModel(Drafter):
    """It prefills only when it is asked to propose, so it costs nothing while it is skipped."""

    name = "model"
    is_costly = holds_one_sequence = True

    def __init__(self, executor: Executor, main: Executor) -> None:
        """Either's vocabulary may be padded past the tokenizer's."""
        self._executor, self._main, self._vocabulary = executor, main, main.signature.vocabulary
        self._reading_seconds = min(self._time_reading() for _ in range(2))  # The first also pages the weights in.
        self.reset()

    @classmethod
    def create(cls, target: Target) -> Self | None:
        return cls(target.draft_executor, target.executor) if target.draft_executor else None

    def _time_reading(self) -> float:
        """For each token."""
        start, count = time.perf_counter(), min(_PROBE_TOKENS, self._executor.expect(_SLOT, _PROBE_TOKENS))
        self._executor.step([Span(_SLOT, [0] * count, wanted=())])
        self._executor.keep(_SLOT, ())
        return (time.perf_counter() - start) / count

    def reset(self) -> None:
        self._tokens: list[int] = []
        self._cached: list[int] = []
        self._executor.clear()

    def begin(self, tokens: list[int], hidden: Floats, slot: int) -> None:
        self._tokens = tokens
        self._executor.set_source(_SLOT, self._main.source(slot))

    def prefill_seconds(self) -> float:
        return self._reading_seconds * (len(self._tokens) - self._shared(self._tokens))

    def _shared(self, tokens: list[int]) -> int:
        """The last of `tokens` is always left to run, since logits are not kept."""
        return self._executor.reachable(_SLOT, shared_length(self._cached, tokens, len(tokens) - 1))

    def propose(self, path: Path) -> list[Proposal]:
        tokens, limits = [*self._tokens, *path], self._executor.signature
        if len(tokens) > self._executor.expect(_SLOT, len(self._tokens)):
            return []
        self._executor.truncate(_SLOT, self._shared(tokens))
        self._cached, shared = tokens, self._executor.length(_SLOT)
        new = [token if token < limits.vocabulary else 0 for token in tokens[shared:]]
        for start in range(0, len(new), MAX_STEP_TOKENS):
            # The root counts as a draft, since asking about it again reads it again.
            span = Span(_SLOT, new[start : start + MAX_STEP_TOKENS], drafts=len(path) + 1)
            try:
                result = self._executor.step([span], DRAFT_TOP_K)
            except NumericalError as error:
                raise NumericalError("The draft model computed NaN or infinite logits. Run without it.") from error
        (prediction,) = top_predictions(result)
        return [(token, (int(9.99 * share),)) for token, share in prediction if token < self._vocabulary]

    def prior(self, evidence: Evidence) -> float:
        (tenths,) = evidence
        return 2.5 + 0.4 * tenths
