"""The sizes of a program's inputs and outputs, which is all that the runtime knows of it."""

from dataclasses import dataclass
from typing import Any, Literal, Self

from infopt.ir.state import NO_STATE, RecurrentState

MAIN = "main"
"""The name of the graph that computes the model's own output."""
EXACT_HEAD = "exact_head"
"""That of one which a backend adds beside a two-stage head. It is not stored."""

Task = Literal["generate", "transcribe", "embed", "rerank", "encode"]
"""What a program is for, by the name of the method that runs it. "encode" is the first half of an encoder-decoder."""
ENCODER_TASKS = ("embed", "rerank", "encode")
"""Those of the programs that read whole texts. The others predict the next token."""


@dataclass(frozen=True)
class GraphSignature:
    hidden: int
    logits: int
    takes_states: bool
    uses_cache: bool
    is_sparse: bool = False
    """Whether generated tokens are computed otherwise than a prompt's."""
    has_features: bool = False


@dataclass(frozen=True, order=True)
class Window:
    """How far back attention sees: the latest `size` positions, or the token's own chunk of them. Size 0 is all."""

    size: int = 0
    is_chunk: bool = False

    @classmethod
    def of(cls, window: int | None, chunk: int | None = None, **_: Any) -> Self:
        """From an attention node's attributes."""
        return cls(chunk or window or 0, bool(chunk))

    def first_seen(self, position: Any) -> Any:
        """The earliest position that a token at `position` sees. It takes arrays too, and may be negative."""
        if not self.size:
            return 0 * position
        return position // self.size * self.size if self.is_chunk else position - self.size + 1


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
class Routing:
    """The bytes of weights that a step of a mixture of experts reads."""

    dense: int
    """Those that every step reads."""
    experts: int
    """Those of all experts."""
    chosen: int
    """Those of the experts that one token chooses."""

    def woken(self, tokens: int) -> float:
        """Those of the experts that so many tokens would choose, if each chose independently and evenly."""
        return self.experts * (1 - (1 - self.chosen / self.experts) ** tokens)


@dataclass(frozen=True)
class Signature:
    graphs: dict[str, GraphSignature]
    vocabulary: int
    max_context: int
    token_budget: TokenBudget | None = None
    rope_switch: int | None = None
    """With LongRoPE, a sequence that grows longer than this must be read again from its start."""
    recurrent: RecurrentState = NO_STATE
    """That of all layers together."""
    routing: Routing | None = None
    sparse_after: int | None = None
    """With sparse attention, the length past which a token reads only a part of its sequence."""
    task: Task = "generate"
    encoder: "Signature | None" = None
    """This and the next two are as in a `Program`."""
    start_token: int | None = None
    frame_width: int = 0

    @property
    def is_encoder(self) -> bool:
        return self.task in ENCODER_TASKS

    def is_long(self, length: int) -> bool:
        return self.rope_switch is not None and length > self.rope_switch
