"""Weighted sums of the key-value cache's lines, which are the inner loop of attention."""

import itertools
import operator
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
        pairs, pieces = list(itertools.product(self._pieces, range(self.rows))), dict[int, Expr]()
        if self.rows > len(self._pieces):  # Whichever are fewer, the factors or the pieces, stay in registers.
            pairs.sort(key=operator.itemgetter(1))
        for offset, row in pairs:
            count = dsl.lanes((total := self._pieces[offset][row]).value)
            if offset not in pieces:
                pieces[offset] = let(cast(load(cache, *line, start + offset, count=count), "float32"))
            total.value = fma(splat(factors[row], count), pieces[offset], total.value)

    def __iter__(self) -> Iterator[tuple[int, int, Expr]]:
        """Each piece, after its row and first column."""
        for offset, totals in self._pieces.items():
            yield from ((row, offset, total.value) for row, total in enumerate(totals))
