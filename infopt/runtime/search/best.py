"""Best of `n`, which drops its weaker attempts on the way (Speculative Rejection, Sun et al., 2024)."""

import math
import numbers
from collections.abc import Callable
from typing import Any

from pydantic import Field

from infopt.errors import UsageError
from infopt.runtime.request import Request
from infopt.runtime.search.branches import Branches, Waiting
from infopt.runtime.search.strategy import Ranked, Strategy

_FEWEST_KEPT = 2


class Best(Strategy):
    """With `answer`, attempts that have one come before those that do not."""

    name = "best"

    score: Callable[[str], Any] | None = None
    """Rates a text, which at a checkpoint is unfinished. Higher is better. The default is the mean log probability."""
    checkpoint: int = Field(64, ge=1)
    """The tokens between checkpoints."""
    keep: float = Field(0.5, gt=0, le=1)
    """The share of unfinished attempts that pass a checkpoint, with any that tie with them. 1 drops none."""

    @property
    def needs_likelihood(self) -> bool:
        return self.score is None

    def run(self, branches: Branches) -> Waiting[list[Ranked]]:
        running, finished = branches.roots, list[Request]()
        while running:
            can_drop = self._kept(len(running)) < len(running)
            yield from branches.extend(running, self.checkpoint if can_drop else max(x.room for x in running))
            finished += [branch for branch in running if branch.is_done]
            running = [branch for branch in running if not branch.is_done]
            if (count := self._kept(len(running))) < len(running):
                scores = {branch: self._score(branches, branch) for branch in running}
                least = sorted(scores.values())[-count]
                branches.drop([branch for branch in running if scores[branch] < least])
                running = [branch for branch in running if scores[branch] >= least]
        read, scores = self.reader(), {branch: self._score(branches, branch) for branch in finished}
        ranked = (Ranked(branch, read(branch), score) for branch, score in scores.items())
        return sorted(ranked, key=lambda each: (each.answer is None, -scores[each.branch]))

    def _kept(self, count: int) -> int:
        return max(math.ceil(self.keep * count), _FEWEST_KEPT)

    def _score(self, branches: Branches, branch: Request) -> float:
        if self.score is None:
            return branches.score(branch)
        found = self.score("".join(branch.pieces))
        found = found.item() if getattr(found, "shape", None) == () else found  # From NumPy or torch.
        if not isinstance(found, numbers.Real) or math.isnan(found):
            raise UsageError(f"score= must give a number, not {found!r:.100}.")
        return float(found)
