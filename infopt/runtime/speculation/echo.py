"""Proposes what the model predicted after a rejected draft, as the continuation of the token that replaced it.

The last step has already computed those predictions. Jacobi decoding uses the same idea (Santilli et al., 2023).
"""

from infopt.runtime.executor import Floats
from infopt.runtime.speculation.drafter import Drafter, Evidence, Path, Prediction, Proposal


class Echo(Drafter):
    name = "echo"

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._observed: dict[int, tuple[list[int], int, dict[Path, Prediction]]] = {}
        """By slot: the sequence, its length at its last tree, and the model's predictions on that tree."""
        self._proposals: dict[Path, list[Proposal]] = {}

    def begin(self, tokens: list[int], hidden: Floats, slot: int) -> None:
        sequence, length, predictions = self._observed.pop(slot, (None, 0, {}))
        taken, self._proposals = tuple(tokens[length:]) if tokens is sequence else (), {}
        if taken and taken[:-1] in predictions:
            fork, top_tokens = len(taken) - 1, dict(predictions[taken[:-1]])
            for path, prediction in predictions.items():
                if len(path) > fork and path[:fork] == taken[:-1]:
                    was_likely = path[fork] in top_tokens
                    proposals = ((token, (was_likely, int(2.99 * share))) for token, share in prediction[:2])
                    self._proposals.setdefault(path[fork + 1 :], []).extend(proposals)

    def propose(self, path: Path) -> list[Proposal]:
        return self._proposals.get(path, [])

    def prior(self, evidence: Evidence) -> float:
        was_likely, thirds = evidence
        return 0.5 + 0.5 * was_likely + 0.7 * thirds

    def observe(self, tokens: list[int], slot: int, predictions: dict[Path, Prediction]) -> None:
        self._observed[slot] = (tokens, len(tokens), predictions)
