"""Proposes the plain spelling of the last few characters that a grammar forces.

Those are not forced as tokens, since the model may spell them together with what follows: ` "` could be the start of
the token ` "/`. It seldom does.
"""

from infopt.runtime.decoding.constraints.matcher import Lookahead
from infopt.runtime.executor import Floats
from infopt.runtime.speculation.drafter import Drafter, Evidence, Path, Proposal


class GrammarGuess(Drafter):
    """It is no plugin, since it needs the grammar's state."""

    name = "grammar"
    lookahead: Lookahead | None = None
    """That of the sequence whose tree is being grown, if it has a grammar."""

    def begin(self, tokens: list[int], hidden: Floats, slot: int) -> None:
        pass

    def propose(self, path: Path) -> list[Proposal]:
        spelling = self.lookahead.open_ending(path) if self.lookahead else []
        return [(spelling[0], (len(spelling) > 1,))] if spelling else []

    def prior(self, evidence: Evidence) -> float:
        return 6
