"""Guesses what a smaller model with the same vocabulary predicts (Leviathan et al., 2023; Chen et al., 2023)."""

import time

from infopt.errors import NumericalError
from infopt.runtime.executor import MAX_STEP_TOKENS, Executor, Floats, Span, shared_length
from infopt.runtime.speculation.drafter import CANDIDATES, Drafter, Guess, Kind, Path, likeliest

_SLOT = 0
_PROBE_TOKENS = 32


class DraftModel(Drafter):
    """It reads the sequence only when it is asked to guess, so it costs nothing while it is passed over."""

    name = "model"
    is_costly = holds_one_sequence = True

    def __init__(self, executor: Executor, vocabulary: int) -> None:
        """`vocabulary` is the main model's. Either's may be padded past the tokenizer's."""
        self._executor, self._vocabulary = executor, vocabulary
        self._reading_seconds = min(self._time_reading() for _ in range(2))  # The first also pages the weights in.
        self.reset()

    def _time_reading(self) -> float:
        """For each token."""
        start, count = time.perf_counter(), min(_PROBE_TOKENS, self._executor.signature.max_context)
        self._executor.step([Span(_SLOT, [0] * count, wanted=())])
        self._executor.keep(_SLOT, ())
        return (time.perf_counter() - start) / count

    def reset(self) -> None:
        self._tokens: list[int] = []
        self._cached: list[int] = []
        self._executor.clear()

    def begin(self, tokens: list[int], hidden: Floats, slot: int) -> None:
        self._tokens = tokens

    def backlog_seconds(self) -> float:
        return self._reading_seconds * (len(self._tokens) - self._shared(self._tokens))

    def _shared(self, tokens: list[int]) -> int:
        """The last of `tokens` is always left to run, since logits are not kept."""
        return shared_length(self._cached, tokens, min(self._executor.length(_SLOT), len(tokens) - 1))

    def guess(self, path: Path) -> list[Guess]:
        tokens, limits = [*self._tokens, *path], self._executor.signature
        if len(tokens) > limits.max_context:
            return []
        self._executor.truncate(_SLOT, shared := self._shared(tokens))
        self._cached = tokens
        new = [token if token < limits.vocabulary else 0 for token in tokens[shared:]]
        for start in range(0, len(new), MAX_STEP_TOKENS):
            try:
                result = self._executor.step([Span(_SLOT, new[start : start + MAX_STEP_TOKENS])], CANDIDATES)
            except NumericalError as error:
                raise NumericalError("The draft model computed NaN or infinite logits. Run without it.") from error
        (prediction,) = likeliest(result)
        return [(token, (int(9.99 * share),)) for token, share in prediction if token < self._vocabulary]

    def trust(self, kind: Kind) -> float:
        (tenths,) = kind
        return 2.5 + 0.4 * tenths
