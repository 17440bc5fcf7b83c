"""At long contexts and in large batches, a step reads more of the key-value cache than of the weights.

This keeps the cache in int8, and can hold it to a budget of tokens: the first few, on which attention rests
(StreamingLLM, Xiao et al., 2023), the latest, and those between that `infopt.runtime.state.eviction` scores highest.
"""

import logging
from typing import Literal

from pydantic import Field

from infopt.calibration.context import Context, Record
from infopt.compile.pipeline.base import Pass, Stage
from infopt.errors import UsageError
from infopt.ir import Program, ops
from infopt.ir.outline import Change
from infopt.ir.signature import TokenBudget
from infopt.ir.verifier import recurrent_states

from .comparison import compare
from .key_outliers import narrow_caches

_log = logging.getLogger("infopt")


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

    def preview(self, program: Program) -> None:
        program.token_budget = self._budget()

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
        return {
            **compare(before, after, self.tokens, context),
            "bytes_per_token_before": before.engine.executor.entry_bytes,
            "bytes_per_token_after": after.engine.executor.entry_bytes,
            "wider_layers": [*wider],
        }

    def _budget(self) -> TokenBudget | None:
        return TokenBudget(self.tokens, self.first, self.recent or self.tokens // 2) if self.tokens else None
