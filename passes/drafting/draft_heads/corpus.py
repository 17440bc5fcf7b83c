"""Has the model write what the head will learn from.

It answers the user's prompts, and then prompts of its own: given the start of a user's turn, a chat model writes the
rest (Magpie, Xu et al., 2024). A model that does not chat goes on from the start of a document. Where the template
takes tools, some of the chats have tools, or ask for JSON or code.
"""

import json
import random
import time
from collections.abc import Generator
from contextlib import closing
from functools import partial

import numpy as np
import safetensors.numpy

from infopt.calibration.context import Context
from infopt.calibration.data import bundled_lines, bundled_starts
from infopt.calibration.recorder import RECORDED_TOP_K, Recorder, Recording, Transcript
from infopt.calibration.samples import Conversation
from infopt.calibration.tool_chats import tool_chats
from infopt.ir import Program
from infopt.runtime.executor import MAX_TOP_K
from infopt.support.hashing import content_key

MAX_TOKENS, MAX_BYTES = 2**20, 2**31
"""Writing stops at either, whatever time is left. The bytes are those of hidden states."""
_PART_SECONDS = 30
_USES = 4
"""Answers to each of the user's prompts."""
_KEPT_START, _KEPT_END = 128, 896
"""A user's prompt loses what lies between these. Reading it takes time and gives no examples."""
_PROMPT_TOKENS, _ANSWER_TOKENS = 80, 160
_ANSWER_TEMPERATURE = 0.7
"""Near enough to greedy to serve that too, and far enough that the answers to one prompt differ."""
_TOOL_SHARE = 0.15
"""Of the topics. Their prompts are long, and take time to read."""
_MARK = "\N{OBJECT REPLACEMENT CHARACTER}"

_Topic = Generator[Recording, None, None]
"""Submits a recording, and is resumed when that has finished."""


def write_corpus(program: Program, seconds: float, context: Context) -> tuple[Transcript, float]:
    """The text, and the time that went into it. That counts the parts which an earlier compile left in the cache."""
    start, length, prompts = time.perf_counter(), min(_PART_SECONDS, seconds), context.prompts
    with context.progress.working("Building a model to write text"):
        recorder = Recorder(context.compile(program))
    building, writing, parts = time.perf_counter() - start, 0.0, list[Transcript]()
    with closing(_Author(recorder, prompts, context.seed)) as author:
        key = content_key([author.key, repr(length)])
        for number in context.progress.track(range(int(seconds / length)), "Writing text for the draft head"):
            if writing + length / 2 < seconds and not _is_full(parts):
                write = partial(author.write, length)
                stored = safetensors.numpy.load(context.cache.remember(content_key([key, str(number)]), write))
                author.upcoming, writing = int(stored.pop("upcoming")), writing + float(stored.pop("seconds"))
                parts.append(Transcript(**stored))
    return Transcript.join(parts), building + writing


def _is_full(parts: list[Transcript]) -> bool:
    return (
        sum(len(part.tokens) for part in parts) >= MAX_TOKENS or sum(part.hidden.nbytes for part in parts) >= MAX_BYTES
    )


class _Author:
    """Keeps the batch full. Topics are numbered, and all that is random in one comes from its number."""

    def __init__(self, recorder: Recorder, prompts: list[list[int]], seed: int) -> None:
        self._recorder, self._seed = recorder, seed
        self._prompts = random.Random(seed).sample(prompts, len(prompts))
        self._openings = bundled_lines(__package__, "openings.txt")
        self._documents = bundled_starts(recorder.tokenizer, recorder.signature, seed)
        self._chats = tool_chats(recorder.tokenizer)
        self._topics: dict[Recording, _Topic] = {}
        self.upcoming = 0

    @property
    def key(self) -> str:
        return content_key(
            [self._recorder.key, json.dumps([self._prompts, self._openings, self._documents, self._chats, self._seed])]
        )

    def close(self) -> None:
        """Unfinished topics refer back to this, and would keep the model in memory."""
        self._topics.clear()

    def write(self, seconds: float) -> bytes:
        """Goes on past `seconds` only until there is a token."""
        start, runs, is_done = time.perf_counter(), list[Transcript](), False
        while not is_done:
            while self._recorder.has_room:
                self._resume(self._topic(self.upcoming))
                self.upcoming += 1
            for recording in self._recorder.step():
                runs += recording.take()
                self._resume(self._topics.pop(recording))
            if time.perf_counter() >= start + seconds:
                runs += [run for recording in self._recorder.running for run in recording.take()]
                is_done = bool(runs)
        counters = {"upcoming": np.array(self.upcoming), "seconds": np.array(time.perf_counter() - start)}
        return safetensors.numpy.save(vars(Transcript.join(runs)) | counters)

    def _resume(self, topic: _Topic) -> None:
        if recording := next(topic, None):
            self._topics[recording] = topic

    def _topic(self, number: int) -> _Topic:
        generator = random.Random(f"{self._seed} {number}")
        if number < _USES * len(self._prompts):
            prompt = self._prompts[number % len(self._prompts)]
            prompt = prompt[:_KEPT_START] + prompt[_KEPT_START:][-_KEPT_END:]
        else:
            prompt = yield from self._invent_prompt(generator)
        yield self._recorder.submit(
            prompt, _ANSWER_TOKENS, _ANSWER_TEMPERATURE, RECORDED_TOP_K, generator.getrandbits(63)
        )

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
        opening, chat = generator.choice(self._openings), Conversation([])
        if self._chats and generator.random() < _TOOL_SHARE:
            chat = generator.choice(self._chats)
            if generator.random() < 0.5:
                return tokenizer.encode_chat(chat, variables=chat.variables)
            opening = chat[0]["content"][:12]
        turn = tokenizer.render_chat([{"role": "user", "content": opening + _MARK}], False, variables=chat.variables)
        start = tokenizer.encode(turn.partition(_MARK)[0], special_tokens=False)
        yield (rest := wander(start))
        # Decoded alone, the first new token might lose its space.
        ending = tokenizer.decode(start + rest.result().token_ids)[len(tokenizer.decode(start)) :]
        return tokenizer.encode_chat([{"role": "user", "content": opening + ending}], variables=chat.variables)
