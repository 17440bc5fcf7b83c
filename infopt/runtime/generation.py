"""What a request gives back."""

from dataclasses import dataclass, field
from typing import Any, Literal

from infopt.runtime.decoding.replies.tools import ToolCall
from infopt.runtime.decoding.sampling import Logprob

FinishReason = Literal["stop", "length", "tool_calls"]


@dataclass
class Drafting:
    """What speculation did. A token that several drafters guessed counts for each."""

    proposed: dict[str, int] = field(default_factory=dict)
    accepted: dict[str, int] = field(default_factory=dict)
    extra_tokens: int = 0
    """Those beyond one for each step."""
    plain_seconds: float = 0.0
    """An estimate, from the step costs measured so far, of what the same tokens would have taken one at a time."""

    def count(self, proposed: list[str], accepted: list[str], extra_tokens: int, plain_seconds: float) -> None:
        for totals, names in ((self.proposed, proposed), (self.accepted, accepted)):
            for name in names:
                totals[name] = totals.get(name, 0) + 1
        self.extra_tokens += extra_tokens
        self.plain_seconds += plain_seconds


@dataclass(frozen=True)
class Stats:
    prompt_tokens: int
    cached_tokens: int
    """Prompt tokens that were in the cache already."""
    prefill_seconds: float
    """Until the first token."""
    decode_seconds: float
    """After the first token."""
    steps: int
    """Decode steps, which are those after the first token."""
    decode_tokens: int
    """The tokens that those steps gave, an EOS included."""
    drafting: Drafting


@dataclass(frozen=True)
class Generation:
    text: str
    """The answer, without any reasoning or calls. Empty if the model has no tokenizer."""
    token_ids: list[int]
    """The new tokens, without the EOS that ended them."""
    finish_reason: FinishReason
    stats: Stats
    logprobs: list[Logprob] | None = None
    """One for each of `token_ids`, if they were asked for."""
    tool_calls: list[ToolCall] = field(default_factory=list)
    """Those that were finished."""
    reasoning: str | None = None
    prompt_logprobs: list[Logprob] | None = None
    """One for each token of the prompt but the first, if they were asked for."""

    @property
    def message(self) -> dict[str, Any]:
        """The reply as a chat's next message."""
        calls = {"tool_calls": [call.as_dict() for call in self.tool_calls]} if self.tool_calls else {}
        reasoning = {"reasoning_content": self.reasoning} if self.reasoning else {}
        return {"role": "assistant", "content": self.text} | reasoning | calls
