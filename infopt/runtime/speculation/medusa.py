"""Drafts with imported Medusa heads. Each guesses one depth of the tree, whatever tokens lie above it."""

import itertools
from typing import Self

from infopt.ir.draft_tables import DraftTables
from infopt.runtime.executor import Executor, Floats, Span
from infopt.runtime.speculation.drafter import Evidence, Path, Proposal, Target
from infopt.runtime.speculation.head import GraphDrafter


def graph_name(depth: int) -> str:
    return f"medusa_{depth}"


class Medusa(GraphDrafter):
    name = "medusa"

    def __init__(self, executor: Executor, tables: DraftTables) -> None:
        super().__init__(executor, tables)
        self._depths = next(depth for depth in itertools.count() if graph_name(depth) not in executor.signature.graphs)
        self._proposals: dict[int, list[Proposal]] = {}

    @classmethod
    def create(cls, target: Target) -> Self | None:
        return cls._if_present(target, graph_name(0))

    def begin(self, tokens: list[int], hidden: Floats, slot: int) -> None:
        self._hidden, self._proposals = hidden[None], {}

    def propose(self, path: Path) -> list[Proposal]:
        if (depth := len(path)) < self._depths and depth not in self._proposals:
            _, found = self._guess(graph_name(depth), Span(0, [0], states=self._hidden))
            self._proposals[depth] = [(token, (*evidence, depth)) for token, evidence in found]
        return self._proposals.get(depth, [])

    def prior(self, evidence: Evidence) -> float:
        return super().prior(evidence[:1])
