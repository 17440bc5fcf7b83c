"""The greatest logits of each row, so that greedy decoding and drafting never copy a whole vocabulary out."""

import operator
from dataclasses import dataclass

from tvm import tirx

from infopt.runtime.executor import MAX_TOP_K

from . import dsl
from .dsl import Array, Buffer, Expr, Register, cast, fma, let, like, load, loop, splat, store, sweep, when
from .isa import Isa
from .sharing import shared_loop

_LANES = 32


@dataclass(frozen=True)
class TopK:
    """`(threads, rows, k, logits, values, ids)`. Ties go to the lower id. A NaN or infinity gives NaN first."""

    vocabulary: int
    stride: int

    def build(self, isa: Isa) -> tirx.PrimFunc:
        results = [Array((None, MAX_TOP_K), element) for element in ("float32", "int32")]
        return dsl.prim_func([None, None, None, Array((None, self.stride)), *results], self._body)

    def _body(self, threads: Expr, rows: Expr, k: Expr, logits: Buffer, values: Buffer, ids: Buffer) -> None:
        with when(k > 0):
            with shared_loop(rows, threads) as row:
                store(values, row, 0, value=splat(float("-inf"), MAX_TOP_K))
                store(ids, row, 0, value=splat(0, MAX_TOP_K, "int32"))  # They stay valid even if every logit is NaN.
                poison = dsl.scratch(_LANES)  # Sums logit * 0, which is NaN unless the logit is finite.
                store(poison, 0, value=splat(0, _LANES))
                for start, count in sweep(self.vocabulary, _LANES):
                    chunk = let(load(logits, row, start, count=count))
                    store(poison, 0, value=fma(chunk, like(0, chunk), load(poison, 0, count=count)))
                    greatest = dsl.fold(tirx.Max, chunk) if count == _LANES else splat(float("inf"), 1)
                    with when(greatest > load(values, row, k - 1)):
                        with loop(start, start + count) as token:
                            _insert(values, ids, row, k, let(load(logits, row, token)), token)
                store(
                    values, row, 0, value=load(values, row, 0) + dsl.fold(operator.add, load(poison, 0, count=_LANES))
                )


def _insert(values: Buffer, ids: Buffer, row: Expr, k: Expr, logit: Expr, token: Expr) -> None:
    with when(logit > load(values, row, k - 1)):
        rank = Register(k - 1)
        with dsl.repeat_while(tirx.all(rank.value > 0, logit > load(values, row, tirx.max(rank.value - 1, 0)))):
            for buffer in (values, ids):
                store(buffer, row, rank.value, value=load(buffer, row, rank.value - 1))
            rank.value -= 1
        store(values, row, rank.value, value=logit)
        store(ids, row, rank.value, value=cast(token, "int32"))
