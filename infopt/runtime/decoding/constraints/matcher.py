"""Follows a sequence through its grammar, and says which tokens may come next."""

import copy
import time
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager

import numpy as np
from llguidance import LLMatcher, LLParserLimits
from numpy.typing import NDArray

from infopt.errors import UsageError
from infopt.runtime.decoding.constraints import trial
from infopt.runtime.decoding.constraints.vocabulary import Vocabulary
from infopt.runtime.decoding.replies.markers import STAND_IN
from infopt.runtime.executor import shared_length

MAX_SECONDS, SECONDS_PER_TOKEN = 0.5, 0.02
"""Of CPU time that a grammar may take from the thread which steps all requests. Usual ones take a hundredth of it."""
_LIMITS = LLParserLimits(verbose_errors=False, max_items_in_row=8000)
_LONGEST_DRAFT = 16


class Grammar:
    """A compiled one. Each sample of a request gets its own `Constraint` from it."""

    def __init__(self, source: str, vocabulary: Vocabulary, what: str) -> None:
        self.vocabulary = vocabulary
        if fault := trial.fault_of(source):
            raise UsageError(f"{what} cannot be used: {fault}.")
        self._start = LLMatcher(vocabulary.tokenizer, source, log_level=0, limits=_LIMITS)
        if not self._start.is_stopped():
            self._start.compute_bitmask()  # A grammar that allows nothing, or is too slow from the start, fails here.
        if fault := self._start.get_error() or "; ".join(self._start.get_grammar_warnings()):
            raise UsageError(f"{what} cannot be used: {_described(fault)}.")

    def matcher(self) -> LLMatcher:
        return self._start.deep_copy()


class Constraint:
    def __init__(self, grammar: Grammar, eos: Collection[int]) -> None:
        self._grammar, self._matcher = grammar, grammar.matcher()
        self._eos = [token for token in eos if 0 <= token < grammar.vocabulary.logits]
        self._tokens: list[int] = []
        self._forced: list[int] | None = None
        self._seconds = 0.0
        self._lookahead = Lookahead(grammar)

    def fork(self) -> "Constraint":
        fork = copy.copy(self)
        vars(fork).update(
            _matcher=self._matcher.deep_copy(), _tokens=[*self._tokens], _lookahead=Lookahead(self._grammar)
        )
        return fork

    def lookahead(self) -> "Lookahead":
        """For a draft tree that starts here."""
        self._lookahead.begin(self._tokens, self.forced)
        return self._lookahead

    @property
    def is_finished(self) -> bool:
        """Whether nothing but an EOS could follow."""
        return self._matcher.is_stopped()

    @property
    def forced(self) -> list[int]:
        """The tokens that must come next: the tokenizer's own spelling of the text that the grammar dictates."""
        if self._forced is None:
            with self._checked():
                self._forced = self._matcher.compute_ff_tokens()
        return self._forced

    def force(self, text: str, token_ids: Mapping[str, int]) -> None:
        """This comes next, if the grammar allows it here. `token_ids` are for its stand-ins."""
        tokenize, tokens = self._grammar.vocabulary.tokenizer.tokenize_str, []
        for part in STAND_IN.split(text):
            tokens += [token_ids[part]] if part in token_ids else tokenize(part)
        if not self.forced and self._matcher.validate_tokens(tokens) == len(tokens):
            self._forced = tokens

    def allows(self, token: int) -> bool:
        """Far quicker than `mask`. Both are for when no token is forced."""
        with self._checked():
            if token in self._eos:
                return self._matcher.is_accepting()
            return self._matcher.validate_tokens([token]) == 1

    def mask(self) -> NDArray[np.bool_]:
        vocabulary = self._grammar.vocabulary
        with self._checked():
            is_accepting, bits = self._matcher.is_accepting(), np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        allowed = np.unpackbits(bits, bitorder="little").view(bool)
        allowed[self._eos] = is_accepting
        return allowed[: vocabulary.logits]

    def consume(self, token: int) -> None:
        self._tokens.append(token)
        self._forced = (self._forced or [])[1:] or None
        with self._checked():
            self._matcher.consume_token(token)

    @contextmanager
    def _checked(self) -> Iterator[None]:
        start = time.thread_time()
        yield
        self._seconds += time.thread_time() - start
        if self._matcher.is_error():
            raise UsageError(f"The grammar failed: {_described(self._matcher.get_error())}.")
        if self._seconds > MAX_SECONDS + SECONDS_PER_TOKEN * len(self._tokens):
            raise UsageError(f"The grammar was stopped, since it takes over {1000 * SECONDS_PER_TOKEN:.0f} ms a token.")


class Lookahead:
    """The grammar's state at each node of a draft tree.

    It has a matcher of its own. So drafts that run into llguidance's limits end the drafting, and change no token.
    """

    def __init__(self, grammar: Grammar) -> None:
        self._grammar = grammar
        self._matcher: LLMatcher | None = None
        self._root: list[int] = []
        self._walked: list[int] = []
        self._forced: dict[tuple[int, ...], int | None] = {}

    def begin(self, tokens: list[int], forced: list[int]) -> None:
        self._root, self._forced = tokens, {(): None}
        self._note_forced((), forced)

    def forced(self, path: tuple[int, ...]) -> int | None:
        if path not in self._forced:
            self._forced[path] = None
            self._note_forced(path, self._at(path).compute_ff_tokens())
        return self._forced[path]

    def open_ending(self, path: tuple[int, ...]) -> list[int]:
        """The tokens of text that must come next, but that the model may spell in other ways."""
        return self._grammar.vocabulary.tokenizer.tokenize_bytes(self._at(path).compute_ff_bytes())

    def allowed(self, path: tuple[int, ...], tokens: Collection[int]) -> set[int]:
        matcher = self._at(path)
        return set() if matcher.is_stopped() else {token for token in tokens if matcher.validate_tokens([token])}

    def _note_forced(self, path: tuple[int, ...], tokens: list[int]) -> None:
        self._forced |= {(*path, *tokens[:count]): token for count, token in enumerate(tokens[:_LONGEST_DRAFT])}

    def _at(self, path: tuple[int, ...]) -> LLMatcher:
        matcher = self._matcher = self._matcher or self._grammar.matcher()
        tokens = [*self._root, *path]
        shared = shared_length(self._walked, tokens, len(tokens))
        if shared < len(self._walked):
            matcher.rollback(len(self._walked) - shared)
        if shared < len(tokens):
            matcher.consume_tokens(tokens[shared:])
        self._walked = tokens
        return matcher


def _described(fault: str) -> str:
    """llguidance's message, without the lines of our own grammar that it quotes."""
    lines = [line.strip() for line in fault.splitlines()]
    if fault.startswith("NoExtension"):
        return "no text can match it"
    if fault.startswith(("lexer precomputation", "lexer error")):
        return "its regexes are too complex"
    if "forced bytes" in fault:
        return "it dictates a character for which the model's tokenizer has no token"
    if "oneOf constraints" in fault:
        return "'oneOf' is supported only where no value can match two of its branches. Use 'anyOf'"
    if "regex parse error" in fault:
        return f"bad regex or 'pattern': {next((x[7:] for x in lines if x.startswith('error: ')), lines[0])}"
    return lines[0].removeprefix("at ").lstrip("0123456789(): ").replace("failed to compile JSON schema: ", "")[:300]
