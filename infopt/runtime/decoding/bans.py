"""The tokens that a request's options rule out at each step, by the rules of transformers' logits processors.

They depend only on the tokens so far, so they are the same with drafts and in any batch.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from infopt.runtime.decoding.options import GenerationOptions
from infopt.runtime.executor import Integers

NO_BANS: dict[str, Any] = {
    "min_new_tokens": 0,
    "min_length": 0,
    "no_repeat_ngram_size": 0,
    "suppress_tokens": (),
    "begin_suppress_tokens": (),
    "bad_words_ids": (),
}
"""Each option that bans tokens, with the value that turns it off."""


class Bans:
    """False if the options ban nothing."""

    def __init__(self, options: GenerationOptions, prompt_length: int) -> None:
        self._options, self._prompt_length = options, prompt_length
        self._is_active = any(getattr(options, name) for name in NO_BANS) or options.forces_tokens
        new = options.min_new_tokens
        self._min_length = options.min_length if new is None else prompt_length + new
        self._endings: dict[int, list[tuple[int, ...]]] | None = None
        """Bad words by their last token but one, or by -1 if they have only one."""

    def __bool__(self) -> bool:
        return self._is_active

    def after(self, history: Sequence[int]) -> Integers:
        """`history` is the prompt and then the output. Some of the ids may lie past the vocabulary."""
        options = self._options
        banned = [*options.suppress_tokens, *self._bad_word_endings(history)]
        if len(history) == self._prompt_length:
            banned += options.begin_suppress_tokens
        if len(history) < self._min_length:
            banned += [token for token in options.ending_tokens if 0 <= token < 2**31]
        if 0 < options.no_repeat_ngram_size <= len(history):
            banned += _ngram_endings(np.asarray(history), options.no_repeat_ngram_size).tolist()
        return np.array(banned, np.int64)

    def forced(self, history: Sequence[int]) -> int | None:
        """The one token that is allowed, whatever else is banned, if there is such a one."""
        options = self._options
        is_last = len(history) == self._prompt_length + options.max_new_tokens - 1
        if is_last and options.forced_eos_token_id is not None and not options.ignore_eos:
            return options.forced_eos_token_id
        return options.forced_bos_token_id if len(history) == 1 else None

    def _bad_word_endings(self, history: Sequence[int]) -> list[int]:
        if self._endings is None:
            endings: dict[int, list[tuple[int, ...]]] = {}
            for word in self._options.bad_words_ids:
                if len(word) > 1 or word[0] not in self._options.eos_token_id:  # An EOS alone is never a bad word.
                    endings.setdefault(word[-2] if len(word) > 1 else -1, []).append(word)
            self._endings = endings
        longer = [word for word in self._endings.get(history[-1], ()) if word[:-1] == tuple(history[1 - len(word) :])]
        return [word[-1] for word in (*self._endings.get(-1, ()), *longer)]


def _ngram_endings(history: Integers, size: int) -> Integers:
    """The tokens that have followed the last `size - 1` before."""
    ends = np.arange(size - 1, len(history))
    for back in range(1, size):
        ends = ends[history[ends - back] == history[-back]]
    return history[ends]
