"""The engine requests behind one API request, and their progress as plain data that can cross threads and machines."""

from collections.abc import Hashable
from dataclasses import dataclass

from infopt.runtime.decoding.sampling import Logprob
from infopt.runtime.engine import Engine
from infopt.runtime.request import FinishReason, Request
from infopt.serve.api.protocol import CompletionParams


@dataclass(frozen=True)
class Token:
    data: bytes
    logprob: float
    top: tuple["Token", ...] = ()

    @property
    def text(self) -> str:
        return self.data.decode(errors="backslashreplace")


@dataclass(frozen=True)
class Delta:
    """What is new in one choice."""

    index: int
    text: str
    tokens: list[Token] | None
    """If logprobs were asked for."""
    finish_reason: FinishReason | None


@dataclass(frozen=True)
class Usage:
    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0


@dataclass(frozen=True)
class Update:
    deltas: list[Delta]
    usage: Usage
    """The running total."""
    is_last: bool


class RequestGroup:
    """One engine request for each choice. The constructor validates and tokenizes the prompts, on any thread."""

    def __init__(self, engine: Engine, params: CompletionParams, group: Hashable = None) -> None:
        """It gets its own share of the cache slots, unless it shares the key `group` with others."""
        self.params, self._tokenizer = params, engine.inputs.require_tokenizer("Text")
        self.requests = engine.inputs.requests(params.prompts, params.samples, params.options, group)
        self._sent = dict.fromkeys(range(len(self.requests)), (0, 0))
        """For each choice whose end has not been reported, how many pieces and logprobs have been sent."""

    @property
    def is_done(self) -> bool:
        return all(each.is_done for each in self.requests) or any(each.error for each in self.requests)

    @property
    def has_output(self) -> bool:
        return any(each.pieces for each in self.requests)

    def update(self) -> Update:
        """The progress since the last update. Raises the error of a request that failed."""
        deltas = [delta for index in list(self._sent) if (delta := self._delta(index, self.requests[index]))]
        firsts = self.requests[:: self.params.samples]
        usage = Usage(
            prompt_tokens=sum(each.prompt_length for each in firsts),
            cached_tokens=sum(each.cached for each in firsts),
            completion_tokens=sum(len(each.tokens) - each.prompt_length for each in self.requests),
        )
        return Update(deltas, usage, is_last=not self._sent)

    def _delta(self, index: int, request: Request) -> Delta | None:
        if request.error:
            raise request.error
        pieces, logprobs = self._sent.pop(index)
        if not request.finish_reason:
            self._sent[index] = (len(request.pieces), len(request.logprobs))
        text, tokens = "".join(request.pieces[pieces:]), list(map(self._token, request.logprobs[logprobs:]))
        if not (text or tokens or request.finish_reason):
            return None
        return Delta(index, text, tokens if "logprobs" in self.params.options else None, request.finish_reason)

    def _token(self, found: Logprob) -> Token:
        to_bytes = self._tokenizer.token_bytes
        return Token(
            to_bytes(found.token_id), found.logprob, tuple(Token(to_bytes(x), y) for x, y in found.top.items())
        )
