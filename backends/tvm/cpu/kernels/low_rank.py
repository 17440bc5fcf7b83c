"""`ops.low_rank` as a row op. A token reads only its own adapter's factors, each as one stream."""

from dataclasses import dataclass
from typing import Any

from tvm import tirx

from . import dsl
from .dsl import Buffer, Expr, Row, fma, index, let, loop, splat, sweep
from .formats import Floats
from .rowwise import sum_of

_LANES = 32
"""A cache line of float16."""
_PREFETCH_BYTES = 2048


@dataclass(frozen=True)
class LowRank:
    down: Floats
    up: Floats
    ranks: tuple[int, ...]

    def emit(self, result: Row, *operands: Any) -> None:
        (y, x, adapter, down, up), (_, rows, outputs) = operands, self.up.shape
        number, weights = let(index(adapter.read(0))), dsl.scratch(rows)
        start, stop = self._rows_before(number), self._rows_before(number + 1)
        with loop(start, stop) as row:
            dot = sum_of(self.down.shape[1], lambda at, n: x.read(at, n) * _streamed(self.down, down, (row, at), n))
            dsl.store(weights, row, value=dot)
        for column, count in sweep(outputs, _LANES):
            result.write(column, y.read(column, count))
        with loop(start, stop) as row:
            weight = let(dsl.load(weights, row))
            for column, count in sweep(outputs, _LANES):
                factor = _streamed(self.up, up, (0, row, column), count)
                result.write(column, fma(splat(weight, count), factor, result.read(column, count)))

    def _rows_before(self, number: Expr) -> Expr:
        own = (tirx.Select(number > each, index(rank), index(0)) for each, rank in enumerate(self.ranks, 1))
        return let(sum(own, index(0)))


def _streamed(form: Floats, stored: Buffer, at: tuple[Expr | int, ...], count: int) -> Expr:
    dsl.prefetch(dsl.address(stored, *at) + _PREFETCH_BYTES)
    return form.read(stored, *at, count=count)
