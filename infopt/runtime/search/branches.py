"""What a strategy can do with the engine: fork, extend, score and drop.

A branch is a request that can be paused. While it is, its slot is kept as a prefix, for itself and for its forks. If
memory runs short the slot is dropped and its tokens are read again later, so no search can block the engine.

Methods that wait are generators, which a strategy calls with `yield from`. They go by token counts alone. So a seed
fixes a search's result, whatever else is in the batch and however many drafts were accepted.
"""

import statistics
from collections.abc import Generator, Sequence
from typing import TypeVar

from infopt.runtime.engine import Engine
from infopt.runtime.request import Request

T = TypeVar("T")
Waiting = Generator[None, None, T]
"""Yields until the engine has taken enough steps, and then returns a `T`."""


class Branches:
    def __init__(self, engine: Engine, roots: list[Request]) -> None:
        self.roots = roots
        """They have only the prompt, and each samples from a random stream of its own."""
        self._engine, self._live = engine, dict.fromkeys(roots)

    def fork(self, branch: Request, token: int) -> Request:
        """A new branch: one that has been expanded, and then this token."""
        self._live[child := branch.fork(token)] = None
        return child

    def start(self, branches: Sequence[Request]) -> None:
        """They go on to their ends."""
        for branch in branches:
            branch.resume()
        self._engine.submit(*branches)

    def extend(self, branches: Sequence[Request], tokens: int) -> Waiting[None]:
        """Each samples so many more tokens, unless it ends first."""
        for branch in branches:
            branch.resume(tokens)
        yield from self._run(branches)

    def expand(self, branches: Sequence[Request], width: int) -> Waiting[None]:
        """Each takes no token, and lists its `width` best in its `continuations`."""
        for branch in branches:
            branch.resume(width=width)
        yield from self._run(branches)

    def next_finished(self, started: list[Request]) -> Waiting[Request]:
        """Takes out of the list the branch that ends with the fewest tokens, and of those the first."""
        while True:
            have_left = [branch.has_left for branch in started]  # First, since another thread may be stepping.
            # Of equal lengths, one that is still running comes first, since it may yet end there.
            lengths = [(len(branch.tokens), has_left) for branch, has_left in zip(started, have_left, strict=True)]
            if (least := min(lengths))[1]:
                self.raise_any_error()
                return started.pop(lengths.index(least))
            yield

    @staticmethod
    def score(branch: Request) -> float:
        """The mean log probability of its tokens. Its strategy must have `needs_likelihood`."""
        return statistics.fmean(each.logprob for each in branch.logprobs) if branch.logprobs else -float("inf")

    def drop(self, branches: Sequence[Request]) -> None:
        self._engine.cancel(*branches)
        for branch in branches:
            self._live.pop(branch, None)

    def drop_all(self) -> None:
        self.drop(list(self._live))

    def raise_any_error(self) -> None:
        for branch in self._live:
            if branch.error:
                raise branch.error

    def _run(self, branches: Sequence[Request]) -> Waiting[None]:
        self._engine.submit(*branches)
        while not all(branch.has_left for branch in branches):
            yield
        self.raise_any_error()
