"""Measures the KL divergence that a change to the cache adds, on texts that are long enough to show it."""

from typing import Any

import torch

from infopt.calibration.context import Context, Record
from infopt.runtime.decoding.bans import NO_BANS
from infopt.runtime.model import Model

_SCORED, _TEXTS = 256, 4
"""The KL is over the last so many tokens of so many texts."""


def compare(before: Model, after: Model, limit: int | None, context: Context) -> Record:
    """On calibration text. If the change acts only past a `limit` of tokens, the model writes on to twice that."""
    texts = context.calibration[-_TEXTS:]
    if limit:
        texts = _continued(before, texts, min(2 * limit, before.max_context), context)
    divergences = [_divergence(before, after, ids) for ids in context.progress.track(texts, "Comparing")]
    return {"added_kl": sum(divergences) / len(texts), "kl_context": max(map(len, texts))}


def _continued(model: Model, texts: list[list[int]], length: int, context: Context) -> list[list[int]]:
    starts = [ids[: length - 1] for ids in texts]
    options: dict[str, Any] = {"temperature": 1, "top_k": 0, "top_p": 1, "ignore_eos": True, "seed": context.seed}
    with context.progress.working(f"Writing texts of {length:,} tokens"):
        written = model.generate_batch(starts, length - min(map(len, starts)), **options, **NO_BANS, num_beams=1)
    return [(start + each.token_ids)[:length] for start, each in zip(starts, written, strict=True)]


def _divergence(before: Model, after: Model, ids: list[int]) -> float:
    last = min(_SCORED, -(-len(ids) // 2))
    p, q = (torch.from_numpy(model.logits(ids, last)).log_softmax(-1) for model in (before, after))
    return max(float((p.exp() * (p - q)).sum(-1).mean()), 0)
