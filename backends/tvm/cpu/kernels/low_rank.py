"""`ops.low_rank` as a row op. A token reads only its own adapter's factors, each as one stream."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tvm import tirx

from infopt.ir.weights.packing import BLOCK

from . import dsl
from .dsl import Buffer, Expr, Row, fma, index, let, loop, splat, sweep
from .formats import Bytes, Floats
from .rowwise import sum_of

_PREFETCH_BYTES = 2048


@dataclass(frozen=True)
class LowRank:
    down: Floats | Bytes
    up: Floats | Bytes
    ranks: tuple[int, ...]

    def emit(self, result: Row, *operands: Any) -> None:
        (y, x, adapter, *stored), (rows, outputs) = operands, self.up.shape[-2:]
        down, up = stored[: len(self.down.arrays)], stored[len(self.down.arrays) :]
        number, weights = let(index(adapter.read(0))), dsl.scratch(rows)
        start, stop = self._rows_before(number), self._rows_before(number + 1)

        def terms(column: Expr, count: int) -> Expr:
            values, scale = _read(self.down, down, row, column, count)
            return x.read(column, count) * values * splat(scale, count)

        with loop(start, stop) as row:
            dsl.store(weights, row, value=sum_of(self.down.shape[1], terms))
        for column, count in sweep(outputs, BLOCK):
            result.write(column, y.read(column, count))
        with loop(start, stop) as row:
            weight = let(dsl.load(weights, row))
            for column, count in sweep(outputs, BLOCK):
                values, scale = _read(self.up, up, row, column, count)
                result.write(column, fma(splat(weight * scale, count), values, result.read(column, count)))

    def _rows_before(self, number: Expr) -> Expr:
        own = (tirx.Select(number > each, index(rank), index(0)) for each, rank in enumerate(self.ranks, 1))
        return let(sum(own, index(0)))


def _read(form: Floats | Bytes, stored: Sequence[Buffer], row: Expr, column: Expr, count: int) -> tuple[Expr, Expr]:
    """Up to a block of a row, and its scale."""
    at = (0, row, column)[-len(form.shape) :]
    dsl.prefetch(dsl.address(stored[0], *at) + _PREFETCH_BYTES)
    if isinstance(form, Bytes):
        return form.levels(stored[0], row, column, count), form.scale(stored[1], row, column)
    return form.read(stored[0], *at, count=count), splat(1, 1)
