"""Drafts with the graph that `draft-heads` added, which predicts the next hidden state from the last and its token."""

import math
from typing import Self

from infopt.errors import NumericalError
from infopt.ir.draft_tables import DraftTables
from infopt.runtime.executor import Executor, Floats, Result, Span
from infopt.runtime.speculation.drafter import DRAFT_TOP_K, Drafter, Evidence, Path, Proposal, Target

HEAD = "head"
"""The name of that graph."""

_COMPARED = 16
"""Probabilities are normalized over this many top tokens."""
_GRADES = 2
"""Evidence values for each unit of log odds."""


class GraphDrafter(Drafter):
    """What the drafters for each kind of head share."""

    is_costly = True

    def __init__(self, executor: Executor, tables: DraftTables) -> None:
        self._executor, self._vocabulary = executor, tables.vocabulary.data

    @classmethod
    def _if_present(cls, target: Target, graph: str) -> Self | None:
        tables = target.draft_tables if graph in target.executor.signature.graphs else None
        return cls(target.executor, tables) if tables else None

    def prior(self, evidence: Evidence) -> float:
        (grade,) = evidence
        return 2.7 + 0.6 * grade / _GRADES

    def _step(self, graph: str, span: Span) -> Result:
        try:
            return self._executor.step([span], _COMPARED, graph)
        except NumericalError as error:
            raise NumericalError("The draft head computed NaN or infinite logits. Turn speculation off.") from error

    def _guess(self, graph: str, span: Span) -> tuple[Floats, list[Proposal]]:
        """The head's state after the span, and the tokens that it expects there."""
        result = self._step(graph, span)
        assert result.token_ids is not None
        (logits,), (indexes,) = result.logits.tolist(), result.token_ids.tolist()
        weights = [math.exp(logit - logits[0]) for logit in logits]
        total = sum(weights)
        return result.hidden, [
            (self._vocabulary[index], (round(_GRADES * math.log(weight / (1.01 * total - weight))),))
            for index, weight in zip(indexes[:DRAFT_TOP_K], weights, strict=False)
            if weight > 0.03 * total
        ]


class Head(GraphDrafter):
    name = "head"

    def __init__(self, executor: Executor, tables: DraftTables) -> None:
        super().__init__(executor, tables)
        self.reset()

    @classmethod
    def create(cls, target: Target) -> Self | None:
        return cls._if_present(target, HEAD)

    def reset(self) -> None:
        self._root = 0
        self._states: dict[Path | None, Floats] = {}
        """The hidden state after each path. The key None is for the state before the root."""

    def begin(self, tokens: list[int], hidden: Floats, slot: int) -> None:
        self._root, self._states = tokens[-1], {None: hidden[None]}

    def propose(self, path: Path) -> list[Proposal]:
        parent, token = (path[:-1], path[-1]) if path else (None, self._root)
        if parent not in self._states:
            self.propose(path[:-1])
        self._states[path], proposals = self._guess(HEAD, Span(0, [token], states=self._states[parent]))
        return proposals
