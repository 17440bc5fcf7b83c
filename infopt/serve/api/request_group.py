"""The engine requests behind one API request, and their progress as plain data that can cross threads and machines."""

import math
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field, replace

from infopt.errors import UsageError
from infopt.runtime.decoding.replies.pieces import Piece, joined
from infopt.runtime.decoding.sampling import Logprob
from infopt.runtime.engine import Engine
from infopt.runtime.generation import FinishReason
from infopt.runtime.request import Request
from infopt.runtime.search import Ranked, searches
from infopt.serve.api.protocol import CompletionParams, Json


@dataclass(frozen=True)
class Token:
    data: bytes
    logprob: float | None
    """None for a prompt's first token."""
    top: tuple["Token", ...] = ()

    @property
    def text(self) -> str:
        return self.data.decode(errors="backslashreplace")


@dataclass(frozen=True)
class Delta:
    """What is new in one choice."""

    index: int
    pieces: list[Piece]
    tokens: list[Token] | None
    """If logprobs were asked for."""
    finish_reason: FinishReason | None
    stop_string: str | None = None
    extensions: Json = field(default_factory=dict)
    """Fields of our own: after a strategy the `answer` and the `candidates`, and for a cut source a `warning`."""

    @property
    def text(self) -> str:
        return joined(self.pieces, "text")


@dataclass(frozen=True)
class Usage:
    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0
    reasoning_tokens: int = 0
    """A part of `completion_tokens`."""


@dataclass(frozen=True)
class Update:
    deltas: list[Delta]
    usage: Usage
    """The running total."""
    is_last: bool


class RequestGroup:
    """One engine request for each choice. The constructor validates and tokenizes the prompts, on any thread.

    With beams or a strategy, the choices are known only once all searches have ended.
    """

    def __init__(self, engine: Engine, params: CompletionParams, group: Hashable = None) -> None:
        """It gets its own share of the cache slots, unless it shares the key `group` with others."""
        self.params, self._engine, self._tokenizer = params, engine, engine.inputs.require_tokenizer("Text")
        if params.echoes and engine.executor.signature.encoder:
            raise UsageError("An encoder-decoder does not continue its prompt, so it takes no echo.")
        asked = (params.prompts, params.samples, params.options, group)
        self._searches = searches(engine, *asked) or []
        self._error: Exception | None = None
        self._choose([] if self._searches else engine.inputs.requests(*asked))

    def _choose(self, requests: list[Request]) -> None:
        self.requests, self._sent = requests, dict.fromkeys(range(len(requests)), (0, 0))
        """For each choice whose end has not been reported, how many pieces and logprobs have been sent."""

    def submit(self) -> None:
        self._engine.submit(*self.requests)
        self.advance()

    def advance(self) -> None:
        """After each step of the engine."""
        if self.requests or self._error:
            return
        try:
            unfinished = [search for search in self._searches if not search.advance()]
        except Exception as error:
            self._error = error
            return
        if not unfinished:
            self._choose([each.branch for search in self._searches for each in search.best(self.params.samples)])

    def cancel(self) -> None:
        self._engine.cancel(*self.requests)
        for search in self._searches:
            search.cancel()

    @property
    def is_done(self) -> bool:
        are_done = bool(self.requests) and all(each.is_done for each in self.requests)
        return are_done or self._error is not None or any(each.error for each in self.requests)

    @property
    def has_output(self) -> bool:
        return any(len(each.tokens) > each.prompt_length for each in self.requests)

    def update(self) -> Update:
        """The progress since the last update. Raises the error of a request that failed."""
        if self._error:
            raise self._error
        deltas = [delta for index in list(self._sent) if (delta := self._delta(index, self.requests[index]))]
        firsts = self.requests[:: self.params.samples]
        usage = Usage(
            prompt_tokens=sum(each.input_length for each in firsts),
            cached_tokens=sum(each.cached for each in firsts),
            completion_tokens=sum(len(each.tokens) - each.prompt_length for each in self.requests),
            reasoning_tokens=sum(each.reasoning_tokens for each in self.requests),
        )
        return Update(deltas, usage, is_last=not self._sent)

    def _delta(self, index: int, request: Request) -> Delta | None:
        if request.error:
            raise request.error
        sent_pieces, sent_logprobs = self._sent.pop(index)
        if not request.finish_reason:
            self._sent[index] = (len(request.output), len(request.logprobs))
        pieces, tokens = request.output[sent_pieces:], list(map(self._token, request.logprobs[sent_logprobs:]))
        if not (pieces or tokens or request.finish_reason):
            return None
        if self.params.echoes and not (sent_pieces or sent_logprobs):
            prompt, ids = self.params.prompts[index // self.params.samples], request.tokens[: request.prompt_length]
            text = prompt if isinstance(prompt, str) else self._tokenizer.decode(ids)
            pieces, tokens = [Piece("text", text), *pieces], [*self._prompt_tokens(request, text), *tokens]
        reported = tokens if request.reports_logprobs else None
        extensions = _search_fields(self._searches[index].ranked) if "strategy" in self.params.options else {}
        if request.finish_reason and request.source and request.source.warning:
            extensions["warning"] = request.source.warning
        return Delta(index, pieces, reported, request.finish_reason, request.stop_string, extensions)

    def _prompt_tokens(self, request: Request, text: str) -> Iterator[Token]:
        """Each spelled as it is in `text`, so that offsets are right. A BOS that was added is spelled as nothing."""
        previous = None
        for token, found in zip(request.tokens, [None, *request.prompt_logprobs], strict=False):
            if (special := self._tokenizer.special_text(token)) is None:
                data, previous = self._tokenizer.added_bytes(previous, token), token
            else:
                data = special.encode() if special in text else b""
            yield replace(self._token(found), data=data) if found else Token(data, None)

    def _token(self, found: Logprob) -> Token:
        to_bytes = self._tokenizer.token_bytes
        return Token(
            to_bytes(found.token_id), found.logprob, tuple(Token(to_bytes(x), y) for x, y in found.top.items())
        )


def _search_fields(ranked: list[Ranked]) -> Json:
    def fields(each: Ranked) -> Json:
        score = None if each.score is None or math.isinf(each.score) else each.score  # JSON has no infinity.
        return {"text": "".join(each.branch.pieces), "answer": each.answer, "score": score}

    return {"answer": ranked[0].answer, "candidates": list(map(fields, ranked))}
