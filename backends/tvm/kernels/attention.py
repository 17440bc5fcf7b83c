"""Attention over the paged cache, for chains, trees and several sequences at once.

A page holds `PAGE` entries of one sequence. Its keys are stored transposed, so that a query meets a whole page with no
horizontal sum. A token in a tree gathers its ancestors' scores to where they would lie in a chain before the softmax,
and so sums in the same order, and to the same bits, as if it had been decoded alone.

In int8, each key and each value has a scale of its own. It goes into the score or the weight, not the inner loops.
"""

import itertools
import math
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

from tvm import tirx

from infopt.runtime.executor import MAX_STEP_TOKENS

from ..plan import PAGE, Place, Pool
from . import dsl, functions
from .dsl import Array, Buffer, Expr, Register, bitcast, cast, fma, let, like, load, loop, splat, store, sweep
from .isa import Isa
from .sharing import shared_loop, small_or_shared

_SUMS = 96
"""Floats that fit in twelve AVX2 registers."""
_FLOAT16_MAX = 65504.0
_SERIAL_TOKENS = 8


@dataclass(frozen=True)
class Columns:
    """Where a value lies: from column `start` of rows that are `stride` wide."""

    stride: int
    start: int


@dataclass(frozen=True)
class _Sequence:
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


class _Sums:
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


@dataclass(frozen=True)
class Attention:
    """`(threads, tokens, first_head, query, key, value, result, pages, places, paths, too_old, *pool)`.

    The four tables are described in `plan.Io`. The layer's heads start at `first_head` of the pool's `pool_heads`.
    """

    heads: int
    kv_heads: int
    head_size: int
    scale: float
    softcap: float | None
    cache: str
    pool_heads: int
    query: Columns
    key: Columns
    value: Columns
    result: Columns

    def build(self, isa: Isa) -> tirx.PrimFunc:
        rows = [Array((None, columns.stride)) for columns in (self.query, self.key, self.value, self.result)]
        arrays = Pool(self.pool_heads, self.head_size, self.cache).page_arrays
        pool = [Array((None, *shape), kind) for shape, kind in arrays]
        tables = [Array((None, *inner), "int32") for inner in ((), (len(Place),), (MAX_STEP_TOKENS,), ())]
        return dsl.prim_func([None, None, None, *rows, *tables, *pool], partial(self._body, isa))

    def _body(self, isa: Isa, threads: Expr, tokens: Expr, first_head: Expr, *buffers: Buffer) -> None:
        query, key, value, result, pages, places, paths, too_old, keys, values, *rest = buffers
        scales = rest[0] if rest else None

        def place(token: Expr, field: Place) -> Expr:
            return let(dsl.index(load(places, token, int(field))))

        def sequence(token: Expr, head: Expr) -> _Sequence:
            return _Sequence(keys, values, scales, pages, place(token, Place.TABLE), let(first_head + head), isa.lanes)

        for head in small_or_shared(self.kv_heads, threads, is_small=tokens <= _SERIAL_TOKENS):
            with loop(tokens) as token:
                self._append(sequence(token, head), place(token, Place.ENTRY), key, value, token, head)

        group = self.heads // self.kv_heads
        with shared_loop(self.kv_heads * tokens, threads) as task:
            head, token = let(tirx.truncdiv(task, tokens)), let(tirx.truncmod(task, tokens))
            cache, first = sequence(token, head), let(dsl.index(load(too_old, token)))
            entry, run, length = (place(token, field) for field in (Place.ENTRY, Place.RUN, Place.LENGTH))
            # After a row of scores for each query, int8 has one of the values' scales.
            scores = dsl.scratch(min(group, _SUMS // PAGE) + len(rest), (tirx.truncdiv(entry, PAGE) + 2) * PAGE)
            for member, count in sweep(group, _SUMS // PAGE):
                columns = [let((head * group + member + offset) * self.head_size) for offset in range(count)]
                self._score(cache, scores, query, token, columns, first, entry)
                with loop(run, length) as step:
                    for row in range(count + len(rest)):
                        store(scores, row, step, value=load(scores, row, load(paths, token, step - run)))
                inverses = [self._exponentiate(scores, row, count, first, length) for row in range(count)]
                for start, width in sweep(self.head_size, _SUMS // count // 32 * 32):
                    sums = _Sums(count, width, isa.lanes)
                    self._mix_run(cache, scores, sums, start, first, run)
                    with loop(tirx.max(first, run), length) as step:
                        page, line = cache.locate(dsl.index(load(paths, token, step - run)))
                        sums.add(
                            [load(scores, row, step) for row in range(count)], values, (page, cache.head, line), start
                        )
                    for row, offset, mixed in sums:
                        mean = mixed * splat(inverses[row], dsl.lanes(mixed))
                        store(result, token, self.result.start + columns[row] + start + offset, value=mean)

    def _append(self, cache: _Sequence, entry: Expr, key: Buffer, value: Buffer, token: Expr, head: Expr) -> None:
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
        self, cache: _Sequence, page: Expr, part: int, line: Expr, source: Callable[[Expr, int], Expr]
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

    def _score(
        self,
        cache: _Sequence,
        scores: Buffer,
        query: Buffer,
        token: Expr,
        columns: list[Expr],
        first: Expr,
        entry: Expr,
    ) -> None:
        """The scores of the queries at `columns` for every entry of the pages that hold `first` to `entry`."""
        last = let(tirx.truncdiv(entry, PAGE))
        with loop(tirx.truncdiv(first, PAGE), last + 1) as number:
            page, following = cache.page(number), cache.page(tirx.min(number + 1, last))
            sums = _Sums(len(columns), PAGE, cache.lanes)
            with loop(self.head_size) as column:
                dsl.prefetch(dsl.address(cache.keys, following, cache.head, column, 0))
                factors = [load(query, token, self.query.start + start + column) for start in columns]
                sums.add(factors, cache.keys, (page, cache.head, column), 0)
            if cache.scales is not None:
                for part, line in itertools.product(range(2), range(0, PAGE, 16)):
                    dsl.prefetch(dsl.address(cache.scales, following, cache.head, part, line))
                store(scores, len(columns), number * PAGE, value=load(cache.scales, page, cache.head, 1, 0, count=PAGE))
            for row, offset, total in sums:
                if cache.scales is not None:
                    total *= load(cache.scales, page, cache.head, 0, offset, count=dsl.lanes(total))
                score = total * like(self.scale / (self.softcap or 1), total)
                capped = functions.tanh(score) * like(self.softcap, score) if self.softcap else score
                store(scores, row, number * PAGE + offset, value=capped)

    def _exponentiate(self, scores: Buffer, row: int, scales_row: int, first: Expr, length: Expr) -> Expr:
        """Turn the scores from `first` to `length` into softmax's numerators, and return one over their sum."""
        store(scores, row, length, value=splat(float("-inf"), PAGE))
        steps = let(tirx.truncdiv(length - first + 15, 16))
        greatest, total = Register(splat(float("-inf"), 16)), Register(splat(0, 16))
        with loop(steps) as step:
            greatest.value = tirx.Max(greatest.value, load(scores, row, first + step * 16, count=16))
        shift = let(splat(dsl.fold(tirx.Max, greatest.value), 16))
        with loop(steps) as step:
            weights = let(functions.exp(load(scores, row, first + step * 16, count=16) - shift))
            total.value += weights
            if self.cache == "int8":
                weights *= load(scores, scales_row, first + step * 16, count=16)
            store(scores, row, first + step * 16, value=weights)
        return let(splat(1, 1) / dsl.fold(operator.add, total.value))

    def _mix_run(self, cache: _Sequence, scores: Buffer, sums: _Sums, start: Expr, first: Expr, run: Expr) -> None:
        """Add the values of the consecutive entries from `first` to `run`, a page at a time."""
        count = let(tirx.truncdiv(run + (PAGE - 1), PAGE))
        with loop(tirx.truncdiv(first, PAGE), count) as number:
            page, following = cache.page(number), cache.page(tirx.min(number + 1, count - 1))
            base = let(number * PAGE)
            with loop(tirx.max(first - base, 0), tirx.min(run - base, PAGE)) as line:
                for column in range(0, sums.width, 64 if self.cache == "int8" else 32):
                    dsl.prefetch(dsl.address(cache.values, following, cache.head, line, start + column))
                weights = [load(scores, row, base + line) for row in range(sums.rows)]
                sums.add(weights, cache.values, (page, cache.head, line), start)
