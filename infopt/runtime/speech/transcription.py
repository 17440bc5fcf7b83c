"""Goes through a recording a window at a time, each of which starts where the last whole segment ended."""

import logging
import math
import statistics
import zlib
from collections.abc import Generator, Iterator
from contextlib import closing
from typing import Any, Literal, NamedTuple

import numpy as np
from pydantic import Field

from infopt.errors import UsageError
from infopt.runtime.encoding.encoder import wrong_task
from infopt.runtime.engine import Engine
from infopt.runtime.executor import Floats
from infopt.runtime.generation import Generation
from infopt.runtime.speech.audio import Audio, audio_blocks
from infopt.runtime.speech.features import COLUMNS_PER_FRAME, SAMPLE_RATE, SAMPLES_PER_TOKEN, framed, log_mel
from infopt.runtime.speech.rules import OutputRules, Stretch, stretches
from infopt.runtime.speech.silence import is_silent, leading_pause
from infopt.runtime.speech.transcript import Segment, Transcript
from infopt.runtime.state.static import Conditioned, SourceSequence
from infopt.support.options import Options

_log = logging.getLogger("infopt")

_FASTEST_SPEECH = 6
"""Tokens a second."""
# These thresholds are those of Radford et al., 2022.
_TEMPERATURES = (0, 0.2, 0.4, 0.6, 0.8, 1)
_MOST_COMPRESSION = 2.4
"""Text that compresses better than this is repeating itself."""
_NO_SPEECH, _UNSURE = 0.6, -1
"""A window is left out if it is this likely to have no speech, and its tokens' mean log probability is below this."""


class TranscriptionOptions(Options):
    """The keyword arguments of `transcribe`."""

    language: str | None = Field(default=None, max_length=32)
    """The code of the one that is spoken, such as "fr". By default it is detected in the first speech."""
    task: Literal["transcribe", "translate"] = "transcribe"
    """A translation is into English."""
    prompt: str = Field(default="", max_length=2**16)
    """Text that the speech is taken to follow, such as names to spell. Only its last 223 tokens count."""
    temperature: float | None = Field(default=None, ge=0, le=2)
    """By default it is 0, and rises for a window on which the model is stuck in a loop."""

    @classmethod
    def subject(cls) -> str:
        return "transcription"


class Window(NamedTuple):
    sequence: Conditioned
    """All the tokens that the decoder read and wrote."""
    segments: list[Segment]


class Transcription:
    """Of one recording. Memory holds only a window of its samples."""

    def __init__(self, engine: Engine, options: TranscriptionOptions) -> None:
        signature, tokens = engine.executor.signature, engine.artifact.manifest.speech
        if not (signature.encoder and tokens) or signature.start_token is None:
            raise wrong_task(signature.task, "transcribe")
        self._engine, self._options, self._tokens, self._sizes = engine, options, tokens, signature.encoder
        self._tokenizer, defaults = engine.inputs.require_tokenizer("Transcription"), engine.inputs.options({})
        self._end, self._suppressed = defaults.eos_token_id[0], np.array(defaults.suppress_tokens, np.int64)
        self._prompt = [*self._previous_text(options.prompt.strip()), signature.start_token]
        self._language = (options.language and options.language.lower()) or (None if tokens.languages else "en")
        if self._language not in (None, *(known := tokens.languages or ["en"])):
            raise UsageError(
                f"Unknown language {options.language!r}. Give one of these codes: {', '.join(sorted(known))}."
            )
        if options.task == "translate" and not tokens.languages:
            raise UsageError("This model knows only English, so it does not translate.")
        self._samples_done, self._texts, self._segments = 0, list[str](), list[Segment]()
        self._warning: str | None = None

    def windows(self, audio: Audio, most_seconds: float = math.inf) -> Generator[Window | None, None, None]:
        """Does the work. It yields after each window, with None for one that has no speech."""
        size, held = self._sizes.max_context * SAMPLES_PER_TOKEN, np.zeros(0, np.float32)
        with closing(audio_blocks(audio, most_seconds, self._warn)) as blocks:
            while len(held := _filled(held, blocks, size)):
                window, used = self._window(held[:size])
                self._samples_done, held = self._samples_done + min(used, len(held)), held[used:]
                yield window

    def result(self) -> Transcript:
        text, seconds = "".join(self._texts).strip(), self._samples_done / SAMPLE_RATE
        return Transcript(text, self._language, seconds, self._segments, self._warning)

    def _warn(self, warning: str) -> None:
        self._warning = warning
        _log.warning(warning)

    def _previous_text(self, prompt: str) -> list[int]:
        if not prompt:
            return []
        ids = self._tokenizer.encode_plain(" " + prompt)
        return [self._tokens.previous, *ids[1 - self._engine.inputs.max_context // 2 :]]

    def _window(self, samples: Floats) -> tuple[Window | None, int]:
        """Also how many of the samples it has dealt with."""
        if pause := leading_pause(samples):
            return None, pause
        if (sequence := self._decoded(samples)) is None:
            return None, len(samples)
        output, length = sequence[len(self._prompt) :], -(-len(samples) // SAMPLES_PER_TOKEN)
        found, stop = stretches(output[len(self._header) :], self._tokens.no_timestamps + 1, length)
        segments = [segment for each in found if (segment := self._segment(each, samples))]
        if segments and self._language is None:
            self._language = next(code for code, token in self._tokens.languages.items() if token == output[0])
        self._segments += segments
        return Window(sequence, segments), stop * SAMPLES_PER_TOKEN

    def _segment(self, stretch: Stretch, samples: Floats) -> Segment | None:
        """None for words that were made up in a silence, or after the recording's end."""
        start, end = (min(time * SAMPLES_PER_TOKEN, len(samples)) for time in (stretch.start, stretch.end))
        if not (text := self._tokenizer.decode(stretch.tokens)).strip() or is_silent(samples[start:end]):
            return None
        self._texts.append(text)
        start_time, end_time = (round((self._samples_done + x) / SAMPLE_RATE, 3) for x in (start, end))
        return Segment(start_time, end_time, text.strip())

    @property
    def _header(self) -> list[list[int]]:
        if not (languages := self._tokens.languages):
            return []
        choices = [languages[self._language]] if self._language else [*languages.values()]
        return [choices, [self._tokens.tasks[self._options.task]]]

    def _decoded(self, samples: Floats) -> Conditioned | None:
        """None if the model hears no speech."""
        features = log_mel(samples, self._sizes.frame_width // COLUMNS_PER_FRAME, self._sizes.max_context)
        prompt = Conditioned(self._prompt, SourceSequence(framed(features)))
        for temperature in _TEMPERATURES if self._options.temperature is None else [self._options.temperature]:
            options: dict[str, Any] = {
                "suppress_tokens": (),
                "begin_suppress_tokens": (),
                "num_beams": 1,
                "logprobs": 0,
            }
            options |= {"temperature": temperature, "seed": 0, "max_new_tokens": self._engine.inputs.max_context}
            request = self._engine.request(prompt, **options)
            rules = OutputRules(self._tokens, self._end, self._suppressed, len(prompt), self._header)
            request.process_logits(rules)
            (result,) = self._engine.run([request])
            logprobs = [each.logprob for each in request.logprobs[len(self._header) :]]
            if rules.no_speech > _NO_SPEECH and statistics.fmean(logprobs or [_UNSURE]) <= _UNSURE:
                return None
            if not self._is_stuck(result, len(samples) / SAMPLE_RATE):
                break
        return Conditioned(request.tokens, prompt.source)

    def _is_stuck(self, result: Generation, seconds: float) -> bool:
        """Speakers repeat themselves too, but not without end, or faster than anyone talks."""
        text = self._tokenizer.decode(tokens := [token for token in result.token_ids if token < self._end]).encode()
        is_too_much = result.finish_reason == "length" or len(tokens) > _FASTEST_SPEECH * seconds
        return is_too_much and len(text) > _MOST_COMPRESSION * len(zlib.compress(text))


def _filled(held: Floats, blocks: Iterator[Floats], size: int) -> Floats:
    while len(held) < size and (block := next(blocks, None)) is not None:
        held = np.concatenate([held, block])
    return held
