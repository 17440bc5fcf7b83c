"""Speculative decoding: draft a tree of continuations, verify it in one step, and keep the path that the model takes.

At each node the request samples a token as it would without drafts, and continues if the tree has that token. So drafts
change how many tokens a step gives, but never which tokens, under any sampling options or grammar.
"""

import time
from collections.abc import Sequence

import numpy as np

from infopt.runtime.executor import Executor, Floats, Result, Span
from infopt.runtime.request import Request, top_k_for
from infopt.runtime.speculation.controller import Controller
from infopt.runtime.speculation.drafter import DRAFT_TOP_K, Drafter, top_predictions
from infopt.runtime.speculation.drafters import Drafters
from infopt.runtime.speculation.tree import Node, grow, trim

MAX_DRAFTING = 8
"""A step with more sequences than this is compute-bound, so it gets no drafts."""


class Speculator:
    def __init__(self, executor: Executor, drafters: Sequence[Drafter]) -> None:
        self._executor, self._plugins = executor, drafters
        self._drafters = Drafters(drafters, executor.signature.vocabulary)
        self._controllers: dict[int, Controller] = {}
        """By the number of sequences in a step."""

    def reset(self) -> None:
        """Forget what was learned about text. The measured step costs are kept."""
        for drafter in self._plugins:
            drafter.reset()
        self._drafters = Drafters(self._plugins, self._executor.signature.vocabulary)

    def recover(self) -> None:
        """Forget everything, since an interrupt may have cut off an update."""
        self._controllers = {}
        self.reset()

    def step(self, requests: dict[int, Request], rooms: dict[int, int]) -> bool:
        """Decode one or more tokens for each request, whose slot must hold all of its tokens but the last.

        `rooms` has the most entries that each slot may gain. Returns False, having done nothing, if a plain step is
        better.
        """
        if len(requests) > MAX_DRAFTING or not any(request.wants_drafts for request in requests.values()):
            return False
        if len(requests) not in self._controllers:
            self._controllers[len(requests)] = Controller(len(requests), self._executor.signature.routing)
        controller, began = self._controllers[len(requests)], time.perf_counter()
        if controller.take_rest() and not any(each.constraint and each.constraint.forced for each in requests.values()):
            return False
        cached = {slot: self._executor.length(slot) for slot in requests}
        try:
            grown = [self._grow(slot, each, rooms[slot], len(requests)) for slot, each in requests.items()]
            trees, start = trim(grown, controller), time.perf_counter()
            top_k = top_k_for(requests.values())
            spans = list(map(_span, requests, requests.values(), trees))
            result = self._executor.step(spans, top_k and max(top_k, DRAFT_TOP_K))
            results = result.split(spans)
            verified = list(zip(requests, requests.values(), trees, results, strict=True))
            for each in verified:
                self._observe(*each)
            seconds, paths = time.perf_counter() - start, []
            for slot, request, nodes, own in verified:
                paths.append(taken := self._follow(request, nodes, own))
                self._keep(slot, cached[slot], taken)
                del cached[slot]
                if own.features is not None:
                    self.read_features(slot, request, own.features[taken])
        except Exception:  # A later step, or a prompt that shares a prefix, must not see rejected tokens.
            for slot, length in cached.items():
                self._executor.truncate(slot, length)
            raise
        size, choosing = 1 + sum(len(nodes) - 1 for nodes in trees), time.perf_counter() - start - seconds
        controller.record(size, sum(map(len, paths)), start - began, seconds, result.expert_bytes)
        for request, nodes, taken in zip(requests.values(), trees, paths, strict=True):
            guessed = [node.probability for node in nodes[1:] if not node.is_forced]
            controller.discount.learn(guessed, sum(not nodes[index].is_forced for index in taken[1:]))
            request.drafting.count(
                proposed=[name for node in nodes for name in node.drafters],
                accepted=[name for index in taken for name in nodes[index].drafters],
                extra_tokens=len(taken) - 1,
                plain_seconds=len(taken) * seconds / controller.costs.relative[size] + choosing,
            )
        return True

    def read_features(self, slot: int, request: Request, features: Floats) -> None:
        """Those of the entries that the request's slot has just gained."""
        if request.speculates and not request.is_done:
            for drafter in self._plugins:
                drafter.read_features(request.tokens, slot, features)

    def _grow(self, slot: int, request: Request, room: int, sequences: int) -> list[Node]:
        if not request.wants_drafts:
            return [Node(request.tokens[-1])]
        cached = self._executor.length(slot)
        lookahead = request.constraint.lookahead() if request.constraint else None
        self._drafters.begin(request.tokens, request.hidden, slot, request.horizon, sequences == 1, lookahead)
        nodes = grow(
            request.tokens[-1], self._drafters, self._controllers[sequences], min(request.room_to_pause, room) - 1
        )
        self._executor.truncate(slot, cached)  # A drafter may have used the model's cache.
        return nodes

    def _observe(self, slot: int, request: Request, nodes: list[Node], result: Result) -> None:
        if request.wants_drafts:
            rows = top_predictions(result)
            predictions = {node.path: rows[node.row] for node in nodes if node.row is not None}
            for drafter in self._plugins:
                drafter.observe(request.tokens, slot, predictions)

    def _follow(self, request: Request, nodes: list[Node], result: Result) -> list[int]:
        """Advance the request down its tree, and return the nodes whose predictions it used."""
        children, taken = {(node.parent, node.token): index for index, node in enumerate(nodes)}, []
        index: int | None = 0
        while index is not None and not request.finish_reason:
            node = nodes[index]
            token = request.advance_if_forced() if node.row is None else request.advance(result, node.row)
            if token is None:  # The drafts' own matcher found a token forced that the request's does not.
                break
            taken.append(index)
            if node.candidates:
                self._drafters.learn(node.candidates, token)
            index = children.get((index, token))
        return taken

    def _keep(self, slot: int, cached: int, taken: list[int]) -> None:
        if taken[-1] == len(taken) - 1:
            self._executor.truncate(slot, cached + len(taken))
        else:
            self._executor.keep(slot, np.concatenate([np.arange(cached), np.add(taken, cached)]))


def _span(slot: int, request: Request, nodes: list[Node]) -> Span:
    """Also gives the nodes their rows. One whose next token is forced needs none, which spares the output head."""
    spared = set() if request.needs_logprobs else {node.parent for node in nodes if node.is_forced}
    wanted = [index for index in range(len(nodes)) if index not in spared]
    for row, index in enumerate(wanted):
        nodes[index].row = row
    parents = [node.parent for node in nodes]
    is_chain = parents == list(range(-1, len(nodes) - 1))
    tokens = [node.token for node in nodes]
    return Span(slot, tokens, wanted, None if is_chain else parents, drafts=len(nodes) - 1)
