"""The sizes of a program's inputs and outputs, which is all that the runtime knows of it."""

from dataclasses import dataclass

MAIN = "main"
"""The name of the graph that computes the model's own output."""


@dataclass(frozen=True)
class GraphSignature:
    hidden: int
    logits: int
    takes_states: bool
    uses_cache: bool
    is_sparse: bool = False
    """Whether generated tokens are computed otherwise than a prompt's."""


@dataclass(frozen=True)
class TokenBudget:
    """A sequence's cache holds at most `tokens` entries, which always include the `first` and the most `recent`."""

    tokens: int
    first: int
    recent: int

    @property
    def evicted_together(self) -> int:
        return min(128, self.tokens // 4)


@dataclass(frozen=True)
class Signature:
    graphs: dict[str, GraphSignature]
    vocabulary: int
    max_context: int
    token_budget: TokenBudget | None = None
