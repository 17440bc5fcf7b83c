"""Has the model write what the head will learn from.

It answers the user's prompts, and then prompts of its own: given the start of a user's turn, a chat model writes the
rest (Magpie, Xu et al., 2024). A model that does not chat goes on from the start of a document.
"""

import json
import random
import time
from collections.abc import Generator
from functools import partial

import numpy as np
import safetensors.numpy

from infopt.cache import content_key
from infopt.calibration import bundled_lines, bundled_starts
from infopt.calibration.recorder import RIVALS, Recorder, Recording, Transcript
from infopt.ir import Program
from infopt.pipeline.base import Context
from infopt.runtime.executor import MAX_TOP_K

MAX_BYTES = 2**31
"""Of hidden states. Writing stops there, whatever time is left."""
_PART_SECONDS = 30
_USES = 4
"""Answers to each of the user's prompts."""
_PROMPT_TOKENS, _ANSWER_TOKENS = 80, 160
_ANSWER_TEMPERATURE = 0.7
"""Near enough to greedy to serve that too, and far enough that the answers to one prompt differ."""
_MARK = "\N{OBJECT REPLACEMENT CHARACTER}"

_Topic = Generator[Recording, None, None]
"""Submits a recording, and is resumed when that has finished."""


def write_corpus(program: Program, seconds: float, context: Context, key: str) -> tuple[Transcript, float]:
    """The text, and the time that went into it. That counts the parts which an earlier compile left in the cache."""
    start, length = time.perf_counter(), min(_PART_SECONDS, seconds)
    with context.progress.working("Building a model to write text"):
        recorder = Recorder(context.compile(program))
    author, parts, spent = _Author(recorder, context.prompts, context.seed), [], time.perf_counter() - start
    key = content_key([key, recorder.key, json.dumps([context.prompts, context.seed, length])])
    for number in context.progress.track(range(int(seconds / length)), "Writing text for the draft head"):
        write = partial(author.write, length)
        stored = safetensors.numpy.load(context.cache.remember(content_key([key, str(number)]), write))
        author.upcoming, spent = int(stored.pop("upcoming")), spent + float(stored.pop("seconds"))
        parts.append(Transcript(**stored))
        if sum(part.hidden.nbytes for part in parts) + parts[-1].hidden.nbytes > MAX_BYTES:
            break
    return Transcript.join(parts), spent


class _Author:
    """Keeps the batch full. Topics are numbered, and all that is random in one comes from its number."""

    def __init__(self, recorder: Recorder, prompts: list[list[int]], seed: int) -> None:
        self._recorder, self._seed = recorder, seed
        self._prompts = random.Random(seed).sample(prompts, len(prompts))
        self._openings = bundled_lines(__package__, "openings.txt")
        self._documents = bundled_starts(recorder.tokenizer, recorder.signature, seed)
        self._topics: dict[Recording, _Topic] = {}
        self.upcoming = 0

    def write(self, seconds: float) -> bytes:
        """Goes on past `seconds` only if nothing has been finished by then."""
        start, runs = time.perf_counter(), list[Transcript]()
        while time.perf_counter() < start + seconds or not runs:
            while self._recorder.has_room:
                self._resume(self._topic(self.upcoming))
                self.upcoming += 1
            for recording in self._recorder.step():
                runs += recording.take()
                self._resume(self._topics.pop(recording))
        runs += [run for recording in self._recorder.running for run in recording.take()]
        counters = {"upcoming": np.array(self.upcoming), "seconds": np.array(time.perf_counter() - start)}
        return safetensors.numpy.save(vars(Transcript.join(runs)) | counters)

    def _resume(self, topic: _Topic) -> None:
        if recording := next(topic, None):
            self._topics[recording] = topic

    def _topic(self, number: int) -> _Topic:
        generator = random.Random(f"{self._seed} {number}")
        if number < _USES * len(self._prompts):
            prompt = self._prompts[number % len(self._prompts)]
        else:
            prompt = yield from self._invent_prompt(generator)
        yield self._recorder.submit(prompt, _ANSWER_TOKENS, _ANSWER_TEMPERATURE, RIVALS, generator.getrandbits(63))

    def _invent_prompt(self, generator: random.Random) -> Generator[Recording, None, list[int]]:
        tokenizer = self._recorder.tokenizer
        wander = partial(
            self._recorder.submit,
            new_tokens=_PROMPT_TOKENS,
            temperature=1,
            top_k=MAX_TOP_K,
            seed=generator.getrandbits(63),
        )
        if tokenizer is None or not tokenizer.has_chat_template:
            yield (document := wander(generator.choice(self._documents)))
            return document.tokens
        opening = generator.choice(self._openings)
        turn = tokenizer.render_chat([{"role": "user", "content": opening + _MARK}], reply=False)
        yield (rest := wander(tokenizer.encode(turn.partition(_MARK)[0], special_tokens=False)))
        return tokenizer.encode_chat([{"role": "user", "content": opening + tokenizer.decode(rest.result().token_ids)}])
