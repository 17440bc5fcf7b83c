"""Writing, finding and moving the cache's entries. `..pages` describes their layout."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tvm import tirx

from ...pages import PAGE
from ..pages import GREATEST_LEVEL, ZERO_POINT, CacheFormat, Line
from ..plan import Column
from . import dsl
from .dsl import Expr, Memory, cast, let, wide
from .rowwise import Sink

_INTEGERS = {4: "int32", 2: "int16", 1: "uint8"}


@dataclass(frozen=True)
class Head:
    """One head of a layer's cache, within a kernel. `layer` has the addresses of its keys, values and scales."""

    format: CacheFormat
    layer: Sequence[Expr]
    number: Expr

    def address(self, part: Line, page: Expr) -> Expr:
        size = self.format.head_bytes(part)
        return let(self.layer[part] + wide(page) * wide(self.format.page_bytes) + wide(self.number * size))

    def elements(self, part: Line, page: Expr) -> Memory:
        return dsl.memory_at(self.address(part, page), _INTEGERS[self.format.element_bytes])

    def scales(self, page: Expr) -> Memory:
        return dsl.memory_at(self.address(Line.SCALES, page), "float32", PAGE)


def element(part: Line, entry: Expr, column: Expr) -> Expr:
    """Where in a head's page one number of a key or a value lies."""
    return (column // 2 * PAGE + entry) * 2 + column % 2 if part is Line.KEYS else column * PAGE + entry


@dataclass(frozen=True)
class Tokens:
    """The step's table, within a kernel."""

    address: Expr
    width: int

    def field(self, token: Expr, column: Expr | int) -> Expr:
        return let(dsl.memory_at(self.address, "int32", self.width)[token, column])

    def page(self, table: Expr, number: Expr) -> Expr:
        """From the list that starts at a token's `Column.TABLE`."""
        return let(dsl.memory_at(self.address, "int32")[table + number])


@dataclass(frozen=True)
class Append(Sink):
    """Stores a token's key or value. After its operand come the table, the layer and, for int8, each head's peak."""

    format: CacheFormat
    part: Line
    table_width: int

    def store(self, token: Expr, column: Expr, value: Expr, *operands: Any) -> None:
        (table, *layer), size = operands[: 1 + len(Line)], self.format.head_size
        target = Tokens(table, self.table_width).field(token, Column.TARGET)
        head, page, entry = Head(self.format, layer, let(column // size)), let(target // PAGE), let(target % PAGE)
        if self.format.is_int8:
            peak = operands[-1](head.number)
            stored = cast(tirx.nearbyint(value * (GREATEST_LEVEL / tirx.max(peak, 1e-30))), "int32") + ZERO_POINT
            with dsl.when(column % size == 0):
                head.scales(page)[self.part, entry] = peak
        else:
            stored = dsl.pack_halves(value * 2.0 ** -self.format.exponents[self.part])
        head.elements(self.part, page)[element(self.part, entry, let(column % size))] = stored


@dataclass(frozen=True)
class Move:
    """A thread takes one line of the pages through all moves, in order. No entry moves forward, so none is lost."""

    page_bytes: int
    unit: int
    """The bytes that each entry has in a line."""
    lines: int
    threads = 256

    def body(self, count: Expr, moves: Expr, area: Expr) -> None:
        line, listed = let(dsl.block(1) * self.threads + dsl.thread()), dsl.memory_at(moves, "int32", 2)
        dsl.wait_for_inputs()
        with dsl.when(line < self.lines), dsl.loop(dsl.integer(count)) as move:
            source, target = (let(listed[move, end]) for end in range(2))
            old, new = (
                dsl.memory_at(area + wide(entry // PAGE) * wide(self.page_bytes), _INTEGERS[self.unit], PAGE)
                for entry in (source, target)
            )
            new[line, target % PAGE] = old[line, source % PAGE]
