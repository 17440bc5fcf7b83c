"""At long contexts a step reads more of the key-value cache than of the weights, and few of the keys matter to a query.

So each token scores the keys on a few columns, and attends to the pages that do best (SparQ, Ribar et al., 2024; Double
Sparsity, Yang et al., 2024). Nothing is evicted: the next token chooses again. `infopt.ir.ops.sparse_attention` has the
rule. This pass measures how much each column of the keys varies, which with the query says how much it moves a score.
"""

import itertools
import math

import torch
from pydantic import Field
from torch import Tensor, fx

from infopt.calibration.context import Context, Record
from infopt.calibration.stream import Sequences, first_tokens
from infopt.compile.pipeline.base import Pass, Stage
from infopt.errors import UsageError
from infopt.ir import FloatWeight, Program, ops
from infopt.ir.ops.sparse_attention import PAGE, tokens_read
from infopt.ir.outline import Change
from infopt.ir.program import attributes, operands

from .comparison import compare

_TOKENS, _RUN = 1024, 64
_REACH = 8
"""Calibration keys are spread over positions up to this many times the tokens that are read."""


class SparseAttention(Pass):
    """Attend only to the parts of a long context that matter to each token. Nothing is evicted."""

    name = "sparse-attention"
    stage = Stage.CACHE
    rank = 1  # compress-kv may rescale the keys.

    tokens: int = Field(default=1024, ge=PAGE, multiple_of=PAGE)
    """How many each token chooses, in pages of 32. It also reads the first 32 and at least the latest 256."""
    columns: float = Field(default=0.25, gt=0, le=1)
    """The share of each key that is read to choose them."""

    def check(self, program: Program) -> None:
        if not _layers(program):
            raise UsageError(
                f"The pass '{self.name}' has nothing to do: it applies to attention over the whole context, without "
                "ALiBi, and this model has none."
            )
        budget = program.token_budget
        if self._limit >= (longest := budget.tokens if budget else program.max_context):
            raise UsageError(
                f"{self.name}:tokens={self.tokens} would skip nothing: a token reads up to {self._limit:,}, and the "
                f"cache holds {longest:,}."
            )

    def foresee(self, program: Program) -> Change:
        """Forecasts are for short contexts, where it changes nothing."""
        return Change(calibrates=True)

    def run(self, program: Program, context: Context) -> Record:
        with context.progress.working("Building the model with dense attention"):
            before = context.compile(program)
        with context.progress.working("Measuring the keys"):
            spreads = _spreads(program, context.calibration, min(_REACH * self._limit, program.max_context))
        for node, spread in spreads.items():
            node.update_kwarg("pages", self.tokens // PAGE)
            node.update_kwarg("columns", math.ceil(self.columns * len(spread) / attributes(node)["kv_heads"]))
            node.update_kwarg("spread", program.store(f"{node.name}.spread", FloatWeight(spread)))
        with context.progress.working("Building it with sparse attention"):
            after = context.compile(program)
        return {**compare(before, after, self._limit, context), "layers": len(spreads), "tokens_read": self._limit}

    @property
    def _limit(self) -> int:
        return tokens_read(self.tokens // PAGE)


def _layers(program: Program) -> list[fx.Node]:
    nodes = program.main.find_nodes(op="call_function", target=ops.attention)
    return [node for node in nodes if not any(map(node.kwargs.get, ("window", "chunk", "slopes")))]


@torch.no_grad()
def _spreads(program: Program, calibration: Sequences, reach: int) -> dict[fx.Node, Tensor]:
    """The standard deviation of each column of each layer's keys.

    The rotary embedding makes even a constant column vary over a long context. So short runs of text are placed all
    over the first `reach` positions. A run's first key is left out: as an attention sink, it is unlike the rest.
    """
    runs = first_tokens(calibration, _TOKENS, _RUN)
    starts = torch.linspace(reach - _RUN, 0, len(runs)).long()  # Falling, so that no run continues the one before.
    offsets = [torch.arange(len(run)) for run in runs]
    positions = torch.cat([start + own for start, own in zip(starts, offsets, strict=True)])
    counted = torch.cat([(own > 0) | (len(own) == 1) for own in offsets])
    keys, found = {node: operands(node)[1] for node in _layers(program)}, {}

    def watch(node: fx.Node, result: Tensor) -> None:
        if node in keys.values():
            found[node] = result[counted].std(0, correction=0)

    program.run(torch.tensor([*itertools.chain(*runs)]), positions, watch=watch)
    return {node: found[key] for node, key in keys.items()}
