"""What a strategy provides. A package adds one by naming its class in the entry point group `infopt.strategies`."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar

from pydantic import Field

from infopt.errors import UsageError
from infopt.runtime.generation import Generation
from infopt.runtime.inputs import MAX_SAMPLES, InputProcessor, Prompt
from infopt.runtime.request import Request
from infopt.runtime.search.answers import Answer, AnswerReader
from infopt.runtime.search.branches import Branches, Waiting
from infopt.support.options import Options

DEFAULT_WIDTH, DEFAULT_TEMPERATURE = 8, 0.7


@dataclass(frozen=True)
class Candidate(Generation):
    answer: Any = None
    """What `answer=` picked out of the text. None if it found nothing, or was not given."""
    score: float | None = None
    """What the strategy ranked it by."""


@dataclass(frozen=True)
class SearchResult(Candidate):
    """The winning candidate."""

    candidates: list[Candidate] = field(default_factory=list)
    """Those that were finished, the winner first. Those that were dropped on the way are left out."""


@dataclass(frozen=True)
class Ranked:
    branch: Request
    answer: Any = None
    score: float | None = None

    def candidate(self) -> Candidate:
        return Candidate(**vars(self.branch.result()), answer=self.answer, score=self.score)


class Strategy(Options):
    """Its fields are its options."""

    name: ClassVar[str]

    n: int = Field(DEFAULT_WIDTH, ge=1, le=MAX_SAMPLES)
    """How many attempts to make."""
    answer: Answer = None
    """Picks the answer out of a text: a regex, whose last match counts, or a function that gives it or None."""

    @classmethod
    def subject(cls) -> str:
        return f"the strategy '{cls.name}'"

    @property
    def needs_likelihood(self) -> bool:
        return False

    def reader(self) -> AnswerReader:
        """A search makes one, which counts the time that a regex takes."""
        return AnswerReader(self.answer)

    def roots(
        self, inputs: InputProcessor, prompt: Prompt, options: Mapping[str, Any], group: Hashable
    ) -> list[Request]:
        """`n` samples. A model that is greedy by default samples at `DEFAULT_TEMPERATURE`."""
        if options.get("temperature") is None and not inputs.defaults.get("temperature"):
            options = {**options, "temperature": DEFAULT_TEMPERATURE}
        checked = inputs.options(options)
        if self.n > 1 and (checked.temperature == 0 or checked.top_k == 1):
            raise UsageError(
                f"With greedy decoding, all attempts of '{self.name}' are the same. Raise temperature or top_k."
            )
        if self.answer is not None:
            inputs.require_tokenizer("answer=")
        roots = inputs.requests([prompt], self.n, options, group)
        for root in roots:
            root.needs_logprobs |= self.needs_likelihood
        return roots

    def run(self, branches: Branches) -> Waiting[list[Ranked]]:
        """Returns finished branches, the best first. All others are dropped for it."""
        raise NotImplementedError
