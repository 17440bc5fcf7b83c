"""The shape of Whisper's output (Radford et al., 2022): a language, a task, and then text between timestamps."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from infopt.artifact.speech_tokens import SpeechTokens
from infopt.runtime.decoding.sampling import Logprob
from infopt.runtime.executor import Floats, Integers


@dataclass
class OutputRules:
    """A `LogitsProcessor` for one window. The model chooses the language as its first token, if it has a choice."""

    tokens: SpeechTokens
    end: int
    """The end-of-text token. Those before it are text."""
    suppressed: Integers
    prompt_length: int
    header: Sequence[Sequence[int]]
    """The choices for each of the tokens that come before the first timestamp."""
    no_speech: float = 0
    """The probability that nobody speaks, once the first token has been chosen."""

    def __call__(self, logits: Floats, history: Sequence[int]) -> Floats:
        if not (output := history[self.prompt_length :]):
            self.no_speech = float(np.exp(Logprob.of(self.tokens.no_timestamps - 1, logits, 0).logprob))
        if len(output) < len(self.header):
            allowed, choices = np.full_like(logits, -np.inf), [*self.header[len(output)]]
            allowed[choices] = logits[choices]
            return allowed
        logits, zero = logits.copy(), self.tokens.no_timestamps + 1
        logits[self.suppressed] = logits[self.end + 1 : zero] = -np.inf
        self._keep_order(logits[:zero], times := logits[zero:], [token - zero for token in output[len(self.header) :]])
        if np.logaddexp.reduce(times) > logits[:zero].max():  # Their probability is spread over many neighbours.
            logits[:zero] = -np.inf
        return logits

    def _keep_order(self, others: Floats, times: Floats, said: list[int]) -> None:
        """In `said` a timestamp is 0 or more. Each segment opens and closes with one, and time never runs back."""
        if not said:
            others[:] = -np.inf
            if self.tokens.latest_start is not None:
                times[self.tokens.latest_start + 1 :] = -np.inf
        elif said[-1] < 0:
            times[: max(said) + 1] = -np.inf
        elif len(said) == 1 or said[-2] >= 0:
            times[:] = -np.inf
        else:
            others[: self.end] = times[: said[-1]] = -np.inf


class Stretch(NamedTuple):
    """A segment's tokens of text, and its timestamps within the window."""

    start: int
    end: int
    tokens: list[int]


def stretches(output: Sequence[int], zero: int, length: int) -> tuple[list[Stretch], int]:
    """The segments of an output for a window of so many timestamps, and the one from which to go on.

    An output that opens a segment and does not close it has met the window's end in the middle of that segment.
    """
    found = list[Stretch]()
    runs = [[*run] for _, run in itertools.groupby(output, lambda token: token >= zero)]
    for before, text, after in zip(runs[::2], runs[1::2], runs[2::2], strict=False):
        found.append(Stretch(min(before[-1] - zero, length), min(after[0] - zero, length), text))
    is_closed = len(runs) % 2 == 1 and len(runs[-1]) == 1
    if found and not is_closed:
        return found, found[-1].end
    if len(runs) == 2:  # The only segment runs to the window's end.
        found.append(Stretch(min(runs[0][-1] - zero, length), length, runs[1]))
    return found, length
