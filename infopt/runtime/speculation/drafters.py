"""Calls the drafters, and turns their proposals into probabilities that are calibrated online.

A token's score is the sum of a learned weight for each proposal of it. A softmax over the proposed tokens and "none of
them" gives the probabilities, so agreement raises a token and a strong alternative lowers it. Each sampled token
updates the weights by one gradient step. Proposals at the root are scored even when none is verified, so drafting that
has backed off resumes when the text becomes predictable.
"""

import math
import statistics
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field

from infopt.errors import InfoptError
from infopt.runtime.decoding.constraints.matcher import Lookahead
from infopt.runtime.executor import Floats
from infopt.runtime.speculation.drafter import Drafter, Evidence, Path, Proposal
from infopt.runtime.speculation.grammar import GrammarGuess

_BASE_SCORE = -3.5
_INITIAL_PRECISION, _MAX_PRECISION = 4.0, 30.0
"""A weight moves by its error over its precision. The cap lets it keep adapting to new text."""
_MAX_SCORE = 30
_USEFUL_CALLS_PER_TOKEN = 0.25
"""How often a costly drafter is expected to pay off. Its prefill time is spread over that many calls."""
_RETRY_STEPS = 100
"""Each time a costly drafter has been skipped for this many steps, one of its timings is replaced by zero."""


@dataclass(frozen=True, slots=True)
class Candidates:
    """The tokens proposed at one node."""

    proposals: dict[Drafter, list[Proposal]]
    probabilities: dict[int, float]
    is_forced: bool = False

    def proposers(self, token: int) -> list[str]:
        if self.is_forced:
            return [GrammarGuess.name]
        return [drafter.name for drafter, own in self.proposals.items() if any(each[0] == token for each in own)]


@dataclass(slots=True)
class _Weight:
    value: float
    precision: float = _INITIAL_PRECISION


@dataclass
class _History:
    """A costly drafter's recent accuracy and timings."""

    accuracy: float = 0.7
    times: deque[float] = field(default_factory=lambda: deque([0.0, 0.0], maxlen=9))
    """The median is used, since the first call includes prefill. The initial zeros make sure that it is tried."""
    idle_steps: int = 0
    prefill_share: float = 0
    """The seconds of its pending prefill that are charged to one call."""


class Drafters:
    def __init__(self, drafters: Sequence[Drafter], vocabulary: int) -> None:
        self._vocabulary, self._guess = vocabulary, GrammarGuess()
        drafters = [*drafters, self._guess]
        self._weights: dict[Drafter, dict[Evidence, _Weight]] = {drafter: {} for drafter in drafters}
        self._cheap = [drafter for drafter in drafters if not drafter.is_costly]
        self._costly = {drafter: _History() for drafter in drafters if drafter.is_costly}

    def begin(
        self,
        tokens: list[int],
        hidden: Floats,
        slot: int,
        horizon: int,
        is_alone: bool,
        grammar: Lookahead | None = None,
    ) -> None:
        """`horizon` is how many more tokens are expected. A drafter's prefill has to pay off within them."""
        self._guess.lookahead = grammar
        for drafter in self._weights:
            drafter.begin(tokens, hidden, slot)
        for drafter, history in self._costly.items():
            is_usable, calls = is_alone or not drafter.holds_one_sequence, _USEFUL_CALLS_PER_TOKEN * horizon
            history.prefill_share = drafter.prefill_seconds() / calls if is_usable else math.inf
            # The estimates for a skipped drafter improve slowly, so that it is tried again.
            history.accuracy, history.idle_steps = min(history.accuracy + 0.0005, 1), history.idle_steps + 1
            if history.idle_steps % _RETRY_STEPS == 0:
                history.times.append(0)

    def propose(self, path: Path, saving: float) -> Candidates:
        """`saving` is the seconds that a correct proposal at this node would save."""
        if (grammar := self._guess.lookahead) and (forced := grammar.forced(path)) is not None:
            return Candidates({}, {forced: 1.0}, is_forced=True)
        proposals = self._proposals(self._cheap, path)
        probabilities = self._probabilities(proposals)
        for drafter, history in self._costly.items():
            uncertainty = 1 - max(probabilities.values(), default=0)  # It adds less when the others are confident.
            if saving * history.accuracy * uncertainty**2 > statistics.median(history.times) + history.prefill_share:
                start = time.perf_counter()
                proposals |= self._proposals([drafter], path)
                history.times.append(time.perf_counter() - start)
                probabilities, history.idle_steps, history.prefill_share = self._probabilities(proposals), 0, 0
        return Candidates(proposals, probabilities)

    def learn(self, candidates: Candidates, sampled: int) -> None:
        for drafter, proposals in candidates.proposals.items():
            weights = self._weights[drafter]
            for token, evidence in proposals:
                weight, expected = weights[evidence], candidates.probabilities[token]
                weight.precision = min(weight.precision + expected * (1 - expected), _MAX_PRECISION)
                weight.value += ((token == sampled) - expected) / weight.precision
            if proposals and (history := self._costly.get(drafter)):
                history.accuracy += 0.03 * ((proposals[0][0] == sampled) - history.accuracy)

    def _proposals(self, drafters: list[Drafter], path: Path) -> dict[Drafter, list[Proposal]]:
        """Those that the grammar allows."""
        proposals = {drafter: drafter.propose(path) for drafter in drafters}
        if (grammar := self._guess.lookahead) is None:
            return proposals
        allowed = grammar.allowed(path, {token for own in proposals.values() for token, _ in own})
        return {drafter: [each for each in own if each[0] in allowed] for drafter, own in proposals.items()}

    def _probabilities(self, proposals: dict[Drafter, list[Proposal]]) -> dict[int, float]:
        scores: dict[int, float] = {}
        for drafter, own in proposals.items():
            weights = self._weights[drafter]
            for token, evidence in own:
                if not 0 <= token < self._vocabulary:
                    raise InfoptError(
                        f"The drafter '{drafter.name}' proposed token {token}, "
                        f"but the model's ids are 0 to {self._vocabulary - 1}."
                    )
                if evidence not in weights:
                    weights[evidence] = _Weight(drafter.prior(evidence))
                scores[token] = scores.get(token, _BASE_SCORE) + weights[evidence].value
        odds = {token: math.exp(min(score, _MAX_SCORE)) for token, score in scores.items()}
        total = 1 + sum(odds.values())
        return {token: each / total for token, each in odds.items()}
