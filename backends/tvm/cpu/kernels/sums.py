"""Weighted sums of the key-value cache's lines, which are the inner loop of attention."""

from collections.abc import Iterator

from . import dsl
from .dsl import Buffer, Expr, Register, cast, fma, let, load, splat

MOST_SUMS = 96
"""Floats that fit in twelve AVX2 registers."""


class Sums:
    """`rows` running sums, each `width` wide and held in pieces of one register."""

    def __init__(self, rows: int, width: int, lanes: int) -> None:
        self.rows, self.width = rows, width
        counts = {offset: min(lanes, width - offset) for offset in range(0, width, lanes)}
        self._pieces = {offset: [Register(splat(0, count)) for _ in range(rows)] for offset, count in counts.items()}

    def add(self, factors: list[Expr], cache: Buffer, line: tuple[Expr, ...], start: Expr | int) -> None:
        """Add a line of the cache, from column `start`, to each row with that row's factor."""
        for offset, totals in self._pieces.items():
            count = dsl.lanes(totals[0].value)
            piece = let(cast(load(cache, *line, start + offset, count=count), "float32"))
            for factor, total in zip(factors, totals, strict=True):
                total.value = fma(splat(factor, count), piece, total.value)

    def __iter__(self) -> Iterator[tuple[int, int, Expr]]:
        """Each piece, after its row and first column."""
        for offset, totals in self._pieces.items():
            yield from ((row, offset, total.value) for row, total in enumerate(totals))
