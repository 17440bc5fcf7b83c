"""Self-consistency (Wang et al., 2023): the answer that most attempts reach. It stops once that cannot be caught."""

import math
from collections import defaultdict
from collections.abc import Hashable
from dataclasses import replace

from infopt.runtime.request import Request
from infopt.runtime.search.branches import Branches, Waiting
from infopt.runtime.search.strategy import Ranked, Strategy


class Vote(Strategy):
    """Without `answer`, whole replies are compared. Of answers that tie, the one that was reached first wins."""

    name = "vote"

    weighted: bool = False
    """Count each vote by its tokens' mean probability, rather than as 1 (Taubenfeld et al., 2025)."""

    @property
    def needs_likelihood(self) -> bool:
        return self.weighted

    def run(self, branches: Branches) -> Waiting[list[Ranked]]:
        read, votes, finished = self.reader(), defaultdict[Hashable, float](float), []
        branches.start(running := list(branches.roots))
        while running and not _is_decided(list(votes.values()), len(running)):
            branch = yield from branches.next_finished(running)
            answer = read(branch) if self.answer is not None else _whole_reply(branch)
            finished.append(Ranked(branch, answer))
            if answer is not None:
                votes[answer] += math.exp(branches.score(branch)) if self.weighted else 1
        scored = [replace(each, score=votes.get(each.answer, 0)) for each in finished]
        return sorted(scored, key=lambda each: (each.answer is None, -votes.get(each.answer, 0)))


def _whole_reply(branch: Request) -> str | None:
    return "".join(piece.text for piece in branch.output if piece.kind != "reasoning").strip() or None


def _is_decided(votes: list[float], outstanding: int) -> bool:
    """`votes` are in the order in which their answers were first reached. No vote counts for more than 1."""
    if not votes:
        return False
    leader = votes.index(most := max(votes))
    earlier, later = votes[:leader], [*votes[leader + 1 :], 0]
    return all(x + outstanding < most for x in earlier) and all(x + outstanding <= most for x in later)
