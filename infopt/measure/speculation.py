"""Measures what speculation gains on real prompts."""

import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

from infopt.calibration.samples import Conversation
from infopt.errors import UsageError
from infopt.runtime.engine import Engine
from infopt.runtime.generation import Generation, Stats
from infopt.runtime.inputs import Prompt
from infopt.runtime.model import Model
from infopt.runtime.request import Request
from infopt.support.progress import Progress

_TURN_TOKENS = 12


@dataclass(frozen=True)
class Pair:
    prompt: list[int]
    plain: Generation
    speculative: Generation


def compare(
    model: Model, prompts: Sequence[Prompt], new_tokens: int, temperature: float, progress: Progress
) -> list[Pair]:
    """Answer each prompt both ways. A text is a user's message, if the model chats.

    The drafters start knowing nothing and learn from prompt to prompt, as in use. Plain decoding teaches them nothing,
    and they are reset before a repeated prompt, so they are never timed on one that they know.
    """
    engine, tokenizer = model.engine, model.engine.inputs.tokenizer
    chats = tokenizer is not None and tokenizer.has_chat_template
    encoded = []
    for number, prompt in enumerate(prompts, 1):
        if chats and isinstance(prompt, str):
            prompt = [{"role": "user", "content": prompt}]
        try:
            variables = prompt.variables if isinstance(prompt, Conversation) else None
            encoded.append(engine.inputs.encode(prompt, variables=variables))
        except UsageError as error:
            raise UsageError(f"Prompt {number}: {error}") from None
    model.reset()
    pairs, seen = [], set()
    for number, ids in enumerate(progress.track(encoded, "Timing")):
        if tuple(ids) in seen:
            model.reset()
        seen.add(tuple(ids))
        options = {"max_new_tokens": new_tokens, "temperature": temperature, "seed": number}
        requests = [engine.request(ids, speculate=speculate, **options) for speculate in (False, True)]
        pairs.append(Pair(ids, *_race(engine, requests)))
    return pairs


def _race(engine: Engine, requests: list[Request]) -> list[Generation]:
    """Decode in short turns, each on its own clock, since a shared machine's speed changes from second to second."""
    seconds = dict.fromkeys(requests, 0.0)
    try:
        for request in requests:
            engine.submit(request)
            first_token = len(request.tokens) + 1
            while not request.is_done and len(request.tokens) < first_token:
                engine.step(only=request)
        while unfinished := [request for request in requests if not request.is_done]:
            request = min(unfinished, key=lambda each: len(each.tokens))
            start, end_of_turn = time.perf_counter(), len(request.tokens) + _TURN_TOKENS
            while not request.is_done and len(request.tokens) < end_of_turn:
                engine.step(only=request)
            seconds[request] += time.perf_counter() - start
    finally:
        engine.cancel(*requests)
    results = {request: request.result() for request in requests}
    return [replace(out, stats=replace(out.stats, decode_seconds=seconds[each])) for each, out in results.items()]


@dataclass(frozen=True)
class SpeedUp:
    """Of decoding alone, as total tokens over total time."""

    prompts: int
    identical: int
    """Prompts that gave the same tokens both ways."""
    plain_tokens_per_second: float
    speculative_tokens_per_second: float
    ratio: float
    tokens_per_step: float
    proposed: dict[str, int]
    accepted: dict[str, int]

    @classmethod
    def of(cls, pairs: Sequence[Pair]) -> Self:
        stats = [pair.speculative.stats for pair in pairs]
        plain, speculative = _rate([pair.plain.stats for pair in pairs]), _rate(stats)
        return cls(
            prompts=len(pairs),
            identical=sum(pair.plain.token_ids == pair.speculative.token_ids for pair in pairs),
            plain_tokens_per_second=plain,
            speculative_tokens_per_second=speculative,
            ratio=speculative / plain,
            tokens_per_step=sum(each.decode_tokens for each in stats) / sum(each.steps for each in stats),
            proposed=dict(sum((Counter(each.drafting.proposed) for each in stats), Counter())),
            accepted=dict(sum((Counter(each.drafting.accepted) for each in stats), Counter())),
        )


def _rate(stats: list[Stats]) -> float:
    if not (tokens := sum(each.decode_tokens for each in stats)):
        raise UsageError("No answer went past its first token, so there is no decoding to time.")
    return tokens / sum(each.decode_seconds for each in stats)
