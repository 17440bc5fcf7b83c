"""What a matmul does with its sums while they are still in a thread's registers."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from ..pages import CacheFormat, Line
from . import dsl
from .dsl import Expr, let, select, when
from .formats import Output
from .functions import Function
from .paging import Append


class Epilogue(Protocol):
    @property
    def width(self) -> int: ...

    @property
    def sums(self) -> int:
        """For each column. If there are two, each has half of every tile's rows."""

    @property
    def finish(self) -> Callable[..., None]:
        """Takes a row, a column, their sums, and the addresses of its own tensors."""


@dataclass(frozen=True)
class PointwiseEpilogue:
    """Values are numbered: the sums, then the vectors, then each op's result. The last is stored."""

    width: int
    output: Output
    sums: int = 1
    ops: tuple[tuple[Function, tuple[int, ...]], ...] = ()

    def finish(self, row: Expr, column: Expr, sums: list[Expr], result: Expr, *vectors: Expr) -> None:
        values = sums + [dsl.memory_at(vector)[column] for vector in vectors]
        for function, operands in self.ops:
            values.append(function(*(values[number] for number in operands)))
        self.output.write(result, self.width, row, column, values[-1])


@dataclass(frozen=True)
class AttentionEpilogue:
    """For the query, key and value. It turns the first two, and stores all three where attention reads them.

    A column's sums are the two that the rotary embedding turns together, one from each half of a head.
    """

    heads: int
    format: CacheFormat
    table_width: int
    output: Output
    sums = 2

    @property
    def width(self) -> int:
        return (self.heads + 2 * self.format.kv_heads) * self.format.head_size // 2

    def finish(self, row: Expr, column: Expr, sums: list[Expr], queries: Expr, waves: Expr, *tensors: Expr) -> None:
        """`tensors` has the step's table, the layer's cache, and then three biases or none."""
        size, pairs, kv_heads = self.format.head_size, self.format.head_size // 2, self.format.kv_heads
        head, pair = let(column // pairs), let(column % pairs)
        places, biases = tensors[: 1 + len(Line)], tensors[1 + len(Line) :]
        firsts = [0, self.heads, self.heads + kv_heads]
        if biases:
            starts = [bias - 4 * first * size for bias, first in zip(biases, firsts, strict=True)]
            bias = dsl.memory_at(select(head < firsts[1], starts[0], select(head < firsts[2], *starts[1:])))
            sums = [let(total + bias[head * size + half * pairs + pair]) for half, total in enumerate(sums)]
        cos, sin = (let(dsl.memory_at(waves, "float32", 2, pairs)[row, kind, pair]) for kind in range(2))
        turned = [let(sums[0] * cos - sums[1] * sin), let(sums[1] * cos + sums[0] * sin)]
        with when(head < self.heads):
            for half, value in enumerate(turned):
                self.output.write(queries, size, let(row * self.heads + head), let(half * pairs + pair), value)
        for part, first, values in ((Line.KEYS, firsts[1], turned), (Line.VALUES, firsts[2], sums)):
            append = Append(kv_heads * size, self.format, part, self.table_width)
            with when(head >= first), when(head < first + kv_heads):
                for half, value in enumerate(values):
                    append.store(row, let((head - first) * size + half * pairs + pair), value, *places)
