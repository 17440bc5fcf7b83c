"""One prompt on its way to a result: what has been generated, and whether to stop."""

import copy
import os
import time
from collections.abc import Hashable, Iterable

import numpy as np

from infopt.errors import UsageError
from infopt.runtime.decoding.constraints.matcher import Constraint, Grammar
from infopt.runtime.decoding.options import GenerationOptions
from infopt.runtime.decoding.output import Output
from infopt.runtime.decoding.replies.pieces import Piece, blocks, joined
from infopt.runtime.decoding.replies.plan import ReplyPlan
from infopt.runtime.decoding.sampling import Continuation, LogitsProcessor, Logprob, Sampler
from infopt.runtime.decoding.text import Tokenizer
from infopt.runtime.executor import NO_ADAPTER, Floats, Result
from infopt.runtime.generation import Drafting, FinishReason, Generation, Stats
from infopt.runtime.state.static import source_of

_NO_TOKEN, _NO_LOGITS = -1, np.zeros(0, np.float32)


class Request:
    hidden: Floats
    """The hidden state from which the last token was chosen, once there is one."""

    def __init__(
        self,
        prompt: list[int],
        options: GenerationOptions,
        tokenizer: Tokenizer | None,
        context: int,
        sample: int = 0,
        is_reply: bool = False,
        plan: ReplyPlan | None = None,
        grammar: Grammar | None = None,
        adapter: int = NO_ADAPTER,
    ) -> None:
        """The text of a reply stands alone. Any other goes on from the prompt's."""
        self.group: Hashable = object()
        """The requests of one group share one caller's part of the slots. It must be set before they are submitted."""
        self.adapter, self.source = adapter, source_of(prompt)
        self.tokens = list(prompt)
        """The prompt and then the output."""
        self.logprobs: list[Logprob] = []
        self.prompt_logprobs: list[Logprob] = []
        self.constraint: Constraint | None = None
        """While it runs, if it has a grammar."""
        self.error: Exception | None = None
        self.has_left = False
        """It is done or paused and the scheduler has let go of it, so any thread may read it."""
        self.needs_logprobs = options.logprobs is not None
        self.continuations: list[Continuation] = []
        """What a search asked it to list, in place of choosing a token."""
        self._pause, self._width, self._logits = context + 1, 0, _NO_LOGITS
        self.drafting = Drafting()
        self.options, self._sampler = options, Sampler(options, sample, len(prompt))
        self.prompt_length = len(prompt)
        self._limit = min(len(prompt) + options.max_new_tokens, context)
        self._eos = set(options.ending_tokens)
        self._tokenizer, self._is_reply, self._plan, self._grammar = tokenizer, is_reply, plan, grammar
        self._call_seed = os.urandom(8).hex()
        self._output = self._new_output()
        self.cached = self._choices = 0
        self._started = self._first_choice = self._last_choice = 0.0
        self.finish_reason: FinishReason | None = None if self.room or self.is_scoring else "length"

    @property
    def output(self) -> list[Piece]:
        """The reply so far: its reasoning, text and calls."""
        return self._output.pieces if self._output else []

    @property
    def pieces(self) -> list[str]:
        """The text of the answer so far."""
        return [piece.text for piece in self.output if piece.kind == "text"]

    @property
    def input_length(self) -> int:
        """The tokens of the prompt as its caller gave it, which for an encoder-decoder is the source."""
        return len(self.source) if self.source else self.prompt_length

    @property
    def reasoning_tokens(self) -> int:
        return self._output.reasoning_tokens if self._output else 0

    @property
    def stop_string(self) -> str | None:
        """The one that ended it, if one did."""
        return self._output.stop_string if self._output else None

    @property
    def is_scoring(self) -> bool:
        """Whether it still needs the logits of some of its prompt's tokens."""
        return self.options.prompt_logprobs and len(self.prompt_logprobs) < self.prompt_length - 1

    @property
    def most_cached(self) -> int:
        """How many of its tokens need not be run. The last always is, since logits are not kept."""
        return len(self.prompt_logprobs) if self.is_scoring else len(self.tokens) - 1

    @property
    def reports_logprobs(self) -> bool:
        return self.options.logprobs is not None

    @property
    def is_done(self) -> bool:
        return self.finish_reason is not None or self.error is not None

    @property
    def is_paused(self) -> bool:
        """Whether it has gone as far as `resume` allowed."""
        return len(self.tokens) >= self._pause and not self.is_done

    @property
    def is_due_to_leave(self) -> bool:
        return self.is_done or self.is_paused

    @property
    def top_k(self) -> int:
        """How many of the greatest logits a step must give it, or 0 for all."""
        return 0 if self.needs_logprobs or self.is_scoring or self._grammar or self._width else self._sampler.top_k

    @property
    def room(self) -> int:
        """The most tokens that it may yet take."""
        return self._limit - len(self.tokens)

    @property
    def room_to_pause(self) -> int:
        return min(self._limit, self._pause) - len(self.tokens)

    @property
    def horizon(self) -> int:
        """A guess at how many more it will take: the longer an answer has run, the longer it tends to go on."""
        return min(self.room, 32 + self._choices)

    @property
    def speculates(self) -> bool:
        return self.options.speculate and not self._width

    @property
    def wants_drafts(self) -> bool:
        return self.speculates and self._choices > 0

    def message_ends(self) -> list[int]:
        """The lengths of the prompt's prefixes that end in an EOS, as a chat's messages do."""
        ending = set(self.options.eos_token_id)
        return [length for length, token in enumerate(self.tokens[: self.prompt_length], 1) if token in ending]

    def process_logits(self, processor: LogitsProcessor) -> None:
        """Before submitting it."""
        self._sampler.processor = processor

    def resume(self, tokens: int | None = None, width: int = 0) -> None:
        """Before submitting it. It will pause after so many `tokens`, or once it has listed `width` continuations."""
        self._pause = len(self.tokens) + (self.room + 1 if tokens is None or tokens >= self.room else tokens)
        self._width, self.has_left = width, False

    def fork(self, token: int) -> "Request":
        """A copy of one that has listed its continuations, with this token after it."""
        fork = copy.copy(self)
        fork.tokens, fork.logprobs, fork.continuations = [*self.tokens], [*self.logprobs], []
        fork.constraint = self.constraint and self.constraint.fork()
        fork._go_on_from(token)
        return fork

    def _go_on_from(self, token: int) -> None:
        """An output cannot be copied, so it is made again. That waits for the end, unless it bears on the tokens."""
        self._output = (
            self._replayed_output() if self.options.stop or self.options.reasoning_budget is not None else None
        )
        logits, self._logits, self.hidden = self._logits, _NO_LOGITS, self.hidden.copy()
        self._take(token, logits)

    def start(self, cached: int) -> None:
        if not self._started:  # One that had to give up its slot starts again.
            self.constraint = self._new_constraint()
            self.cached, self._started = cached, time.perf_counter()

    def score(self, start: int, logits: Floats) -> None:
        """Note the log probabilities of the prompt, from rows of logits that begin at position `start`."""
        for position in range(len(self.prompt_logprobs), min(start + len(logits), self.prompt_length - 1)):
            found = Logprob.of(self.tokens[position + 1], logits[position - start], self.options.logprobs or 0)
            self.prompt_logprobs.append(found)
        if not (self.room or self.is_scoring):
            self._first_choice = self._last_choice = time.perf_counter()
            self.finish_reason = "length"

    def advance(self, result: Result, row: int) -> int:
        """Choose the next token from the last one's row of a step's result."""
        logits, self.hidden = result.logits[row], result.hidden[row]
        if self._width:
            self._list_continuations(logits, result)
            return _NO_TOKEN
        if self.constraint is None:
            token = self._sampler.choose(
                logits, None if result.token_ids is None else result.token_ids[row], self.tokens
            )
        elif self.constraint.forced:
            token = self._take_forced(self.constraint)
        else:
            logits = self._exact_where_needed(logits, result, self.constraint)
            token = self._sampler.choose_allowed(logits, self.tokens, self.constraint)
        return self._take(token, logits)

    def advance_if_forced(self) -> int | None:
        """Take the next token without any logits, if the grammar leaves no choice."""
        return self._append(self._take_forced(self.constraint)) if self.constraint and self.constraint.forced else None

    def recover(self) -> None:
        """Make all else agree with `tokens` again, in case an interrupt cut off `advance`."""
        if self._started and not self.is_done:
            generated = self.tokens[self.prompt_length :]
            self._sampler.rewind(len(generated))
            del self.logprobs[len(generated) :]
            self._output, self.constraint = self._new_output(), self._new_constraint()
            for token in generated:
                self._follow(token)
            self._choices, self._last_choice = len(generated), time.perf_counter()
            self._first_choice = self._first_choice or self._last_choice
            if generated:
                self._finish_if_due(is_eos=False)

    def result(self) -> Generation:
        if self.error:
            raise self.error
        if self.finish_reason is None:
            raise UsageError("This request has not finished: it needs more steps, or it was cancelled.")
        prefill, decode = self._first_choice - self._started, self._last_choice - self._first_choice
        tokens = max(self._choices - 1, 0)
        steps = tokens - self.drafting.extra_tokens
        return Generation(
            text=joined(self.output, "text"),
            token_ids=self.tokens[self.prompt_length :],
            finish_reason=self.finish_reason,
            stats=Stats(self.input_length, self.cached, prefill, decode, steps, tokens, self.drafting),
            logprobs=self.logprobs if self.reports_logprobs else None,
            tool_calls=[call for block in blocks(self.output) if (call := block.call)],
            reasoning=joined(self.output, "reasoning") or None,
            prompt_logprobs=self.prompt_logprobs if self.options.prompt_logprobs else None,
        )

    def _exact_where_needed(self, logits: Floats, result: Result, constraint: Constraint) -> Floats:
        """After a two-stage head, the tokens that a grammar allows may all have been scored coarsely."""
        is_coarse = result.exact_logits and not constraint.allows(int(logits.argmax()))
        return result.exact_logits(self.hidden) if result.exact_logits and is_coarse else logits

    def _list_continuations(self, logits: Floats, result: Result) -> None:
        constraint = self.constraint
        if constraint and constraint.forced:  # No option bans it, as in `advance`.
            self.continuations = [Continuation(token := constraint.forced[0], Logprob.of(token, logits, 0).logprob, 0)]
        else:
            logits = self._exact_where_needed(logits, result, constraint) if constraint else logits
            allowed = constraint.mask() if constraint else None
            self.continuations = self._sampler.continuations(logits, self.tokens, allowed, self._width)
        if self.needs_logprobs:
            self._logits = logits.copy()  # A view would keep the whole step's.
        self._pause = len(self.tokens)

    def _take(self, token: int, logits: Floats) -> int:
        if self.needs_logprobs and token not in self._eos:
            self.logprobs.append(Logprob.of(token, logits, self.options.logprobs or 0))
        return self._append(token)

    def _take_forced(self, constraint: Constraint) -> int:
        self._sampler.skip()
        return constraint.forced[0]

    def _append(self, token: int) -> int:
        if token not in self._eos:
            self.tokens.append(token)  # From here on, `recover` keeps the token.
            self._follow(token)
        self._last_choice, self._choices = time.perf_counter(), self._choices + 1
        if self._choices == 1:
            self._first_choice = self._last_choice
        self._finish_if_due(is_eos=token in self._eos)
        return token

    def _follow(self, token: int) -> None:
        if self._output:
            self._output.push(token)
        if self.constraint:
            self.constraint.consume(token)
            self._end_reasoning_if_due(self.constraint)

    def _end_reasoning_if_due(self, constraint: Constraint) -> None:
        budget = self.options.reasoning_budget
        if budget is not None and self._output and self._output.is_reasoning and self.reasoning_tokens >= budget:
            assert self._plan and self._plan.reasoning
            constraint.force(self._plan.reasoning.close, self._plan.markers.token_ids)

    def _new_output(self) -> Output | None:
        if self._tokenizer is None:
            return None
        before = () if self._is_reply else self.tokens[: self.prompt_length]
        return Output(self._tokenizer, self.options.stop, before, self._plan, self._call_seed)

    def _replayed_output(self) -> Output | None:
        if output := self._new_output():
            for token in self.tokens[self.prompt_length :]:
                output.push(token)
        return output

    def _new_constraint(self) -> Constraint | None:
        if self._grammar is None:
            return None
        self._end_reasoning_if_due(constraint := Constraint(self._grammar, self._eos))
        return constraint

    def _finish_if_due(self, is_eos: bool) -> None:
        is_cut = not self.room or (is_eos and self.room == 1 and self.options.forced_eos_token_id is not None)
        is_stopped = (is_eos and not is_cut) or self.stop_string or (self.constraint and self.constraint.is_finished)
        if is_stopped or is_cut:
            self._output = output = self._output or self._replayed_output()
            if output:
                output.finish()
            self.finish_reason = "length" if not is_stopped else "tool_calls" if output and output.has_calls else "stop"
            self.constraint = None  # It may hold megabytes.


def top_k_for(requests: Iterable[Request]) -> int:
    """What a step needs to serve them all."""
    needs = [request.top_k for request in requests]
    return max(needs, default=0) if all(needs) else 0
