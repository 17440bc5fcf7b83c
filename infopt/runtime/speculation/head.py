"""Guesses with the graph that `draft-heads` added, which maps a hidden state and the token chosen there to the next."""

import math

from infopt.errors import NumericalError
from infopt.ir.draft_tables import DraftTables
from infopt.runtime.executor import Executor, Floats, Span
from infopt.runtime.speculation.drafter import CANDIDATES, Drafter, Guess, Kind, Path

HEAD = "head"
"""The name of that graph."""

_COMPARED = 16
"""Probabilities are shared out among this many tokens."""
_GRADES = 2
"""Kinds to a unit of log odds."""


class Head(Drafter):
    name = "head"
    is_costly = True

    def __init__(self, executor: Executor, tables: DraftTables) -> None:
        self._executor, self._vocabulary = executor, tables.vocabulary.data
        self.reset()

    def reset(self) -> None:
        self._root = 0
        self._states: dict[Path | None, Floats] = {}
        """The hidden state after each path. None stands for the place before the root."""

    def begin(self, tokens: list[int], hidden: Floats, slot: int) -> None:
        self._root, self._states = tokens[-1], {None: hidden[None]}

    def guess(self, path: Path) -> list[Guess]:
        parent, token = (path[:-1], path[-1]) if path else (None, self._root)
        if parent not in self._states:
            self.guess(path[:-1])
        try:
            result = self._executor.step([Span(0, [token], states=self._states[parent])], _COMPARED, HEAD)
        except NumericalError as error:
            raise NumericalError("The draft head computed NaN or infinite logits. Turn speculation off.") from error
        assert result.token_ids is not None
        self._states[path], (logits,), (indexes,) = result.hidden, result.logits.tolist(), result.token_ids.tolist()
        weights = [math.exp(logit - logits[0]) for logit in logits]
        total = sum(weights)
        return [
            (self._vocabulary[index], (round(_GRADES * math.log(weight / (1.01 * total - weight))),))
            for index, weight in zip(indexes[:CANDIDATES], weights, strict=False)
            if weight > 0.03 * total
        ]

    def trust(self, kind: Kind) -> float:
        (grade,) = kind
        return 2.7 + 0.6 * grade / _GRADES
