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
class Signature:
    graphs: dict[str, GraphSignature]
    vocabulary: int
    max_context: int
