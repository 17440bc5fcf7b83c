"""Grows a sequence's tree from all drafters, likeliest node first (EAGLE-2, Li et al., 2024; OPT-Tree, Wang et al.,
2024), and gives a step's drafts to the likeliest nodes of all its trees (TETRIS, Wu et al., 2025).
"""

import heapq
import itertools
from dataclasses import dataclass, field

from infopt.runtime.speculation.controller import Controller
from infopt.runtime.speculation.drafter import Path
from infopt.runtime.speculation.drafters import Candidates, Drafters


@dataclass(slots=True)
class Node:
    token: int
    parent: int = -1
    path: Path = ()
    probability: float = 1.0
    """That the model accepts the whole path."""
    drafters: list[str] = field(default_factory=list)
    candidates: Candidates | None = None
    """The tokens proposed to follow it."""
    is_forced: bool = False
    """Whether a grammar allows no other token after its parent."""
    row: int | None = None
    """Its row in the step's result, if it has one."""


def grow(root: int, drafters: Drafters, controller: Controller, depth: int) -> list[Node]:
    """The nodes that may be worth verifying, likeliest first, and no more than `depth` below the root."""
    nodes = [Node(root)]
    frontier: list[tuple[float, int, int]] = []
    while True:
        node, least = nodes[-1], controller.least_probability(len(nodes))
        if len(node.path) < depth and (node.probability > least or not node.path):
            node.candidates = drafters.propose(node.path, (node.probability - least) * controller.token_seconds)
            for token, probability in node.candidates.probabilities.items():
                heapq.heappush(frontier, (-node.probability * probability, len(nodes) - 1, token))
        if not frontier or -frontier[0][0] <= least:
            return nodes
        negated, index, token = heapq.heappop(frontier)
        path, source = (*nodes[index].path, token), nodes[index].candidates
        assert source
        nodes.append(Node(token, index, path, -negated, source.proposers(token), is_forced=source.is_forced))


def trim(trees: list[list[Node]], controller: Controller) -> list[list[Node]]:
    """The part of each tree that is worth verifying. A parent comes before its children."""
    drafts = sorted(
        (-node.probability * controller.discount.factor ** max(guesses - 1, 0), number)
        for number, nodes in enumerate(trees)
        for node, guesses in zip(nodes[1:], itertools.accumulate(not x.is_forced for x in nodes[1:]), strict=True)
    )
    owners = [number for _, number in drafts[: controller.best_size([-negated for negated, _ in drafts]) - 1]]
    return [_likeliest_path_first(nodes[: 1 + owners.count(number)]) for number, nodes in enumerate(trees)]


def _likeliest_path_first(nodes: list[Node]) -> list[Node]:
    """Depth first, so that the accepted entries usually lie together in the cache already and need not be moved."""
    ancestries: list[tuple[int, ...]] = []
    for index, node in enumerate(nodes):
        ancestries.append((*ancestries[node.parent], index) if index else ())
    order = sorted(range(len(nodes)), key=ancestries.__getitem__)
    for node in nodes[1:]:
        node.parent = order.index(node.parent)
    return [nodes[index] for index in order]
