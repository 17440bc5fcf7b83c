"""Measures what speculation gains on real prompts."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from infopt.errors import UsageError
from infopt.model import Model, Prompt
from infopt.progress import Progress
from infopt.runtime.request import Generation, Stats


@dataclass(frozen=True)
class Pair:
    plain: Generation
    speculative: Generation


def compare(
    model: Model, prompts: Sequence[Prompt], new_tokens: int, temperature: float, progress: Progress
) -> list[Pair]:
    """Answer each prompt both ways, taking turns to go first. A text is a user's message, if the model chats.

    The drafters start knowing nothing and learn from prompt to prompt, as in use. Plain decoding teaches them nothing,
    and they are reset before a repeated prompt, so they are never timed on one that they know.
    """
    chats = model._tokenizer is not None and model._tokenizer.has_chat_template
    encoded = []
    for number, prompt in enumerate(prompts, 1):
        if chats and isinstance(prompt, str):
            prompt = [{"role": "user", "content": prompt}]
        try:
            encoded.append(model._encode(prompt))
        except UsageError as error:
            raise UsageError(f"Prompt {number}: {error}") from None
    model.reset()
    pairs, seen = [], set()
    for number, ids in enumerate(progress.track(encoded, "Timing")):
        if tuple(ids) in seen:
            model.reset()
        seen.add(tuple(ids))
        is_first = number.bit_count() % 2 == 0  # Takes turns without a period that the file's prompts could share.
        answers = {
            speculate: model.generate(ids, new_tokens, temperature=temperature, seed=number, speculate=speculate)
            for speculate in (is_first, not is_first)
        }
        pairs.append(Pair(answers[False], answers[True]))
    return pairs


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
