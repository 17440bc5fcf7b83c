"""Writes keys and values into the cache's pages: those of a step's tokens, or of a source's static state."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from tvm import tirx

from ...pages import PAGE, Pool
from ..plan import Place
from . import dsl, functions
from .dsl import Array, Buffer, Columns, Expr, Register, bitcast, cast, let, like, load, loop, splat, store, sweep
from .isa import Isa
from .sharing import shared_loop

_FLOAT16_MAX = 65504.0


@dataclass(frozen=True)
class HeadPages:
    """One token's view of one key-value head's cache."""

    keys: Buffer
    values: Buffer
    scales: Buffer | None
    pages: Buffer
    table: Expr
    head: Expr
    lanes: int

    def page(self, number: Expr) -> Expr:
        return let(dsl.index(load(self.pages, self.table + number)))

    def locate(self, entry: Expr) -> tuple[Expr, Expr]:
        return self.page(tirx.truncdiv(entry, PAGE)), let(tirx.truncmod(entry, PAGE))


def _head_part(rows: Buffer, token: Expr, start: Expr, column: Expr, count: int) -> Expr:
    return load(rows, token, start + column, count=count)


@dataclass(frozen=True)
class Append:
    """`Attention` calls `write` for its own tokens."""

    head_size: int
    cache: str
    key: Columns
    value: Columns

    def write(self, cache: HeadPages, entry: Expr, key: Buffer, value: Buffer, token: Expr, head: Expr) -> None:
        page, line = cache.locate(entry)
        sources = [
            partial(_head_part, source, token, where.start + head * self.head_size)
            for source, where in ((key, self.key), (value, self.value))
        ]
        inverses = [self._store_scale(cache, page, part, line, source) for part, source in enumerate(sources)]
        for column, count in sweep(self.head_size, 8):
            k, v = (
                let(self._narrow(source(column, count), inverse))
                for source, inverse in zip(sources, inverses, strict=True)
            )
            store(cache.values, page, cache.head, line, column, value=v)
            for lane in range(count):
                store(cache.keys, page, cache.head, column + lane, line, value=dsl.part(k, lane, 1) if count > 1 else k)

    def _store_scale(
        self, cache: HeadPages, page: Expr, part: int, line: Expr, source: Callable[[Expr, int], Expr]
    ) -> Expr | None:
        """Store the scale of a key or a value, if the cache has any, and return its inverse."""
        if cache.scales is None:
            return None
        # Compared as integers, magnitudes keep their order and NaN is the greatest, so it is not lost.
        greatest = Register(splat(0, lanes := math.gcd(self.head_size, 8), "int32"))
        for column, count in sweep(self.head_size, lanes):
            greatest.value = tirx.Max(greatest.value, bitcast(functions.absolute(source(column, count)), "int32"))
        largest = let(bitcast(dsl.fold(tirx.Max, greatest.value), "float32"))
        store(cache.scales, page, cache.head, part, line, value=largest * like(1 / 127, largest))
        return let(tirx.Select(largest > like(1e-30, largest), like(127, largest) / largest, like(0, largest)))

    def _narrow(self, x: Expr, inverse_scale: Expr | None) -> Expr:
        if inverse_scale is not None:
            return cast(functions.round_to_int32(x * splat(inverse_scale, dsl.lanes(x))), "int8")
        return x if self.cache == "float32" else cast(functions.clamp(x, -_FLOAT16_MAX, _FLOAT16_MAX), self.cache)


@dataclass(frozen=True)
class FillStatic:
    """`(threads, tokens, rows, pages, places, *pool)`: a part of one source's static state."""

    pool: Pool
    stride: int

    def build(self, isa: Isa) -> tirx.PrimFunc:
        tables = [Array((None,), "int32"), Array((None, len(Place)), "int32")]
        pool = [Array((None, *shape), kind) for shape, kind in self.pool.page_arrays]
        return dsl.prim_func([None, None, Array((None, self.stride)), *tables, *pool], partial(self._body, isa))

    def _body(self, isa: Isa, threads: Expr, tokens: Expr, *buffers: Buffer) -> None:
        (rows, pages, places, keys, values), pool = buffers, self.pool
        halves = (Columns(self.stride, start) for start in (0, pool.heads * pool.head_size))
        append = Append(pool.head_size, pool.dtype, *halves)
        with shared_loop(pool.heads, threads) as head, loop(tokens) as token:
            entry = let(dsl.index(load(places, token, int(Place.ENTRY))))
            append.write(
                HeadPages(keys, values, None, pages, dsl.index(0), head, isa.lanes), entry, rows, rows, token, head
            )
