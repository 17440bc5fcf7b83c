"""Speculative decoding: guess a tree of continuations, run it in one step, and keep the path that the model takes.

At each node the request samples its token as it would have anyway, and goes on if the tree has that token. So drafts
decide only how many tokens a step gives, never which, under any sampling options.
"""

import time
from collections.abc import Sequence

import numpy as np

from infopt.runtime.executor import Executor, Result, Span
from infopt.runtime.request import Request
from infopt.runtime.speculation.controller import Controller
from infopt.runtime.speculation.drafter import CANDIDATES, Drafter, likeliest
from infopt.runtime.speculation.panel import Panel
from infopt.runtime.speculation.tree import Node, grow


class Speculator:
    def __init__(self, executor: Executor, drafters: Sequence[Drafter]) -> None:
        self._executor, self._drafters = executor, drafters
        self._panel, self._controller = Panel(drafters), Controller()

    def reset(self) -> None:
        """Forget what was learned about text. What steps cost on this machine still holds."""
        for drafter in self._drafters:
            drafter.reset()
        self._panel = Panel(self._drafters)

    def step(self, slot: int, request: Request) -> None:
        """Decode one or more tokens. The slot must hold all of the request's tokens but the last."""
        cached, began = self._executor.length(slot), time.perf_counter()
        self._panel.begin(request.tokens, request.hidden, slot, request.horizon)
        try:
            nodes = grow(request.tokens[-1], self._panel, self._controller, depth=request.room - 1)
            self._executor.truncate(slot, cached)  # A drafter may have used the model's cache.
            start = time.perf_counter()
            result = self._verify(slot, nodes, request.sampler.top_k)
            predictions = likeliest(result)
            for drafter in self._drafters:
                drafter.observe([node.path for node in nodes], predictions)
            verified = time.perf_counter()
            taken = self._follow(nodes, result, request)
            choosing = time.perf_counter() - verified
            if taken[-1] == len(taken) - 1:
                self._executor.truncate(slot, cached + len(taken))
            else:
                self._executor.keep(slot, np.concatenate([np.arange(cached), np.add(taken, cached)]))
        except BaseException:  # A later step, or a prompt that shares this prefix, must not see rejected tokens.
            self._executor.truncate(slot, cached)
            raise
        seconds = time.perf_counter() - start - choosing
        self._controller.record(len(nodes), len(taken), start - began, seconds)
        request.drafting.count(
            proposed=[name for node in nodes for name in node.drafters],
            accepted=[name for index in taken for name in nodes[index].drafters],
            extra_tokens=len(taken) - 1,
            plain_seconds=len(taken) * seconds / self._controller.costs.relative[len(nodes)] + choosing,
        )

    def _verify(self, slot: int, nodes: list[Node], top_k: int) -> Result:
        parents = [node.parent for node in nodes]
        is_chain = parents == list(range(-1, len(nodes) - 1))
        span = Span(slot, [node.token for node in nodes], range(len(nodes)), None if is_chain else parents)
        return self._executor.step([span], top_k and max(top_k, CANDIDATES))

    def _follow(self, nodes: list[Node], result: Result, request: Request) -> list[int]:
        """Advance the request down the tree, and return the nodes whose predictions it used."""
        children, taken = {(node.parent, node.token): index for index, node in enumerate(nodes)}, []
        index: int | None = 0
        while index is not None and not request.finish_reason:
            taken.append(index)
            token = request.advance(result, index)
            if ballot := nodes[index].ballot:
                self._panel.learn(ballot, token)
            index = children.get((index, token))
        return taken
