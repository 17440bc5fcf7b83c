"""The row ops of routers and experts. Places and choices are whole numbers, held in floats."""

from dataclasses import dataclass
from typing import Any

from tvm import tirx

from . import dsl
from .dsl import Register, Row, cast, fma, index, let, load, loop, splat, store, sweep, when
from .formats import Floats

_LANES = 16


@dataclass(frozen=True)
class Choose:
    """`ops.top_k`, by insertion. Even among NaNs, its places are distinct and within the run."""

    runs: int
    size: int
    k: int

    def emit(self, result: Row, *operands: Any) -> None:
        (x,), best = operands, dsl.scratch(self.k)
        store(best, self.k - 1, value=splat(0, 1))
        with loop(self.runs) as run, loop(self.size) as place:
            score, first = let(x.read(run * self.size + place)), let(run * self.k)
            with when(tirx.any(place < self.k, score > load(best, self.k - 1))):
                rank = Register(tirx.min(place, self.k - 1))
                with dsl.repeat_while(tirx.all(rank.value > 0, score > load(best, tirx.max(rank.value - 1, 0)))):
                    store(best, rank.value, value=load(best, rank.value - 1))
                    result.write(first + rank.value, result.read(first + rank.value - 1))
                    rank.value -= 1
                store(best, rank.value, value=score)
                result.write(first + rank.value, cast(place, "float32"))


@dataclass(frozen=True)
class Take:
    runs: int
    size: int
    count: int
    """From each run."""

    def emit(self, result: Row, *operands: Any) -> None:
        x, places = operands
        with loop(self.runs) as run, loop(run * self.count, (run + 1) * self.count) as column:
            result.write(column, x.read(run * self.size + index(places.read(column))))


@dataclass(frozen=True)
class ExpertRows:
    table: Floats
    k: int

    def emit(self, result: Row, *operands: Any) -> None:
        (choices, stored), (rows, width) = operands, self.table.shape
        with loop(self.k) as choice:
            expert = let(index(choices.read(choice)))
            row = let(tirx.Select(expert < 0, index(rows - 1), expert))
            for column, count in sweep(width, _LANES):
                result.write(choice * width + column, self.table.read(stored, row, column, count=count))


@dataclass(frozen=True)
class Mix:
    """In the order of the choices, whatever order the experts were computed in."""

    width: int
    k: int

    def emit(self, result: Row, *operands: Any) -> None:
        x, shares = operands
        for column, count in sweep(self.width, 4 * _LANES):
            total = Register(splat(0, count))
            with loop(self.k) as choice:
                share = splat(shares.read(choice), count)
                total.value = fma(x.read(choice * self.width + column, count), share, total.value)
            result.write(column, total.value)
