"""At long contexts and in large batches, a step reads more of the key-value cache than of the weights.

This keeps the cache in int8, and can hold it to a budget of tokens: the first few, on which attention rests
(StreamingLLM, Xiao et al., 2023), the latest, and those between that `infopt.runtime.state.eviction` scores highest.
"""

import logging
from typing import Any, Literal

import torch
from pydantic import Field

from infopt.calibration.context import Context, Record
from infopt.compile.pipeline.base import Pass, Stage
from infopt.errors import UsageError
from infopt.ir import Program, ops
from infopt.ir.outline import Change
from infopt.ir.signature import TokenBudget
from infopt.ir.verifier import recurrent_states
from infopt.runtime.decoding.bans import NO_BANS
from infopt.runtime.model import Model

from .key_outliers import narrow_caches

_log = logging.getLogger("infopt")

_SCORED, _TEXTS = 256, 4
"""The KL is over the last so many tokens of so many texts."""


class CompressKv(Pass):
    """Keep the key-value cache in 8 bits, and optionally within a budget of tokens."""

    name = "compress-kv"
    stage = Stage.CACHE

    bits: Literal[8, 16] = 8
    """For each cached number."""
    tokens: int | None = Field(default=None, ge=32)
    """The most that a sequence's cache holds. The default is all."""
    first: int = Field(default=4, ge=0)
    """How many of those are the sequence's first."""
    recent: int | None = Field(default=None, ge=1)
    """How many of those are its latest. The default is half."""

    def check(self, program: Program) -> None:
        if not any(program.nodes(ops.attention)):
            raise UsageError("compress-kv found no attention, so there is no cache to compress.")
        if self.bits == 8 and any(node.kwargs.get("slopes") for node in program.nodes(ops.attention)):
            raise UsageError("With ALiBi the cache holds positions, which 8 bits cannot. Use compress-kv:bits=16.")
        if self.tokens and recurrent_states(program):
            raise UsageError("compress-kv's tokens= does not apply to recurrent layers, which cannot forget a token.")
        if not (budget := self._budget()):
            if self.recent is not None or self.first != type(self)().first:
                raise UsageError("compress-kv's first and recent are parts of a budget, so they need tokens=.")
        elif budget.tokens >= program.max_context:
            raise UsageError(
                f"compress-kv:tokens={self.tokens} would evict nothing: the context is {program.max_context}."
            )
        elif budget.first + budget.recent > (most := budget.tokens - budget.evicted_together):
            raise UsageError(f"With compress-kv:tokens={self.tokens}, first and recent may add up to {most} at most.")

    def foresee(self, program: Program) -> Change:
        return Change(cache_bits=self.bits)

    def run(self, program: Program, context: Context) -> Record:
        with context.progress.working("Building the model with its whole cache"):
            before = context.compile(program)
        wider = narrow_caches(program, "int8" if self.bits == 8 else "float16", context.calibration)
        if wider:
            _log.warning(
                "compress-kv keeps %d of %d layers' caches in more than %d bits: their keys have a large bias that "
                "turns with position. A shorter --max-context may avoid that.",
                *(len(wider), len([*program.nodes(ops.attention)]), self.bits),
            )
        program.token_budget = self._budget()
        with context.progress.working("Building it with the compressed cache"):
            after = context.compile(program)
        texts = self._texts(before, context)
        divergences = [_divergence(before, after, ids) for ids in context.progress.track(texts, "Comparing")]
        return {
            "added_kl": sum(divergences) / len(texts),
            "kl_context": max(map(len, texts)),
            "bytes_per_token_before": before.engine.executor.entry_bytes,
            "bytes_per_token_after": after.engine.executor.entry_bytes,
            "wider_layers": [*wider],
        }

    def _budget(self) -> TokenBudget | None:
        return TokenBudget(self.tokens, self.first, self.recent or self.tokens // 2) if self.tokens else None

    def _texts(self, model: Model, context: Context) -> list[list[int]]:
        """Calibration text. To try a budget, the model writes on until that is twice as long as the budget."""
        texts = context.calibration[-_TEXTS:]
        if not self.tokens:
            return texts
        length = min(2 * self.tokens, model.max_context)
        starts = [ids[: length - 1] for ids in texts]
        with context.progress.working(f"Writing texts of {length:,} tokens"):
            options: dict[str, Any] = {
                "temperature": 1,
                "top_k": 0,
                "top_p": 1,
                "ignore_eos": True,
                "seed": context.seed,
            }
            written = model.generate_batch(starts, length - min(map(len, starts)), **options, **NO_BANS)
        return [(start + each.token_ids)[:length] for start, each in zip(starts, written, strict=True)]


def _divergence(before: Model, after: Model, ids: list[int]) -> float:
    last = min(_SCORED, -(-len(ids) // 2))
    p, q = (torch.from_numpy(model.logits(ids, last)).log_softmax(-1) for model in (before, after))
    return max(float((p.exp() * (p - q)).sum(-1).mean()), 0)
