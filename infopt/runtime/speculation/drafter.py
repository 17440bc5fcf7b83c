"""The drafter interface. A package adds a drafter by naming its class in the entry point group `infopt.drafters`."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, Self

import numpy as np

from infopt.artifact.folder import Artifact, read_draft_tables
from infopt.errors import InfoptError
from infopt.ir.draft_tables import DraftTables
from infopt.runtime.executor import Executor, Floats, Result
from infopt.support import plugins

DRAFT_TOP_K = 4
"""How many of a model's most likely tokens are worth proposing."""

Path = tuple[int, ...]
"""The draft tokens between the end of the sequence and a node of the draft tree."""

Evidence = tuple[int, ...]
"""Why a token is proposed, such as the length of a match. A weight is learned for each value, so use few values."""

Proposal = tuple[int, Evidence]
"""A token id and the evidence for it."""

Prediction = list[tuple[int, float]]
"""The top tokens, most likely first, with probabilities that are normalized over those tokens."""


@dataclass(frozen=True)
class Target:
    """The model that a drafter proposes tokens for."""

    artifact: Artifact
    executor: Executor
    draft_executor: Executor | None = None
    """Runs the smaller model that was given to `load` as `draft`."""

    @cached_property
    def draft_tables(self) -> DraftTables | None:
        """What the pass `draft-heads` stored in the artifact."""
        return read_draft_tables(self.artifact.folder)


class Drafter(ABC):
    """Proposes tokens for the model to verify. Each loaded model has its own instance, used by one thread at a time."""

    name: ClassVar[str]
    """The name of its entry point, and its key in a generation's statistics."""
    is_costly: ClassVar[bool] = False
    """A costly drafter is timed, and is called only where the expected gain exceeds that time."""
    holds_one_sequence: ClassVar[bool] = False
    """Set on a costly drafter that caches only one sequence. It is not called in a batch."""

    @classmethod
    def create(cls, target: Target) -> Self | None:
        """Called as a model is loaded. Returns None if the drafter does not apply to that model."""
        return cls()

    @abstractmethod
    def begin(self, tokens: list[int], hidden: Floats, slot: int) -> None:
        """Start a draft tree after `tokens`, whose last token was sampled from the hidden state `hidden`.

        A request passes the same list each time, and only appends to it. The model's cache `slot` holds every token
        but the last. In a batch, `begin` and `propose` are called for each sequence in turn, then `observe` for each.
        """

    @abstractmethod
    def propose(self, path: Path) -> list[Proposal]:
        """The tokens that may follow the sequence and then `path`, best first."""

    def prior(self, evidence: Evidence) -> float:
        """The initial weight of this evidence: what it adds to a token's log odds, which start at -3.5."""
        return 2.5

    def prefill_seconds(self) -> float:
        """The time that a costly drafter needs to catch up with the sequence before it can propose."""
        return 0

    def observe(self, tokens: list[int], slot: int, predictions: dict[Path, Prediction]) -> None:  # noqa: B027
        """Receive the model's prediction at each node of a sequence's tree, unless a grammar forced the next token."""

    def read_features(self, tokens: list[int], slot: int, features: Floats) -> None:  # noqa: B027
        """Receive the model's features for the entries that a slot has just gained, if its graph gives any."""

    def reset(self) -> None:  # noqa: B027
        """Forget all sequences and whatever was learned from them."""


def create_drafters(target: Target) -> list[Drafter]:
    """Every installed drafter that applies to the model, in order of name."""
    drafters = []
    for name in sorted(plugins.installed("drafter")):
        kind = plugins.load("drafter", name)
        if not (isinstance(kind, type) and issubclass(kind, Drafter) and getattr(kind, "name", None) == name):
            raise InfoptError(f"The drafter '{name}' must be a subclass of infopt.drafter.Drafter with that `name`.")
        if (drafter := kind.create(target)) is not None:
            drafters.append(drafter)
    return drafters


def top_predictions(result: Result) -> list[Prediction]:
    """A prediction for each row."""
    if result.token_ids is not None:
        token_ids, top_logits = result.token_ids[:, :DRAFT_TOP_K], result.logits[:, :DRAFT_TOP_K]
        rows = list(zip(token_ids.tolist(), top_logits.tolist(), strict=True))
    else:
        rows = []
        for logits in result.logits:
            near = np.flatnonzero(logits >= logits.max() - 4)  # Much quicker than partitioning the whole row.
            best = near[np.argsort(-logits[near], kind="stable")[:DRAFT_TOP_K]]
            rows.append((best.tolist(), logits[best].tolist()))
    return [_normalized(*row) for row in rows]


def _normalized(tokens: list[int], logits: list[float]) -> Prediction:
    weights = [math.exp(logit - logits[0]) for logit in logits]
    total = sum(weights)
    return [(token, weight / total) for token, weight in zip(tokens, weights, strict=True)]
