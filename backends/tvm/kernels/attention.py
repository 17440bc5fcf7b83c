"""Attention over the paged cache, for chains, trees and several sequences at once.

A page holds `PAGE` entries of one sequence. Its keys are stored transposed, so that a query meets a whole page with no
horizontal sum. A token in a tree gathers its ancestors' scores to where they would lie in a chain before the softmax,
and so sums in the same order, and to the same bits, as if it had been decoded alone.
"""

import operator
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

from tvm import tirx

from infopt.runtime.executor import MAX_STEP_TOKENS

from ..plan import PAGE, Place
from . import dsl, functions
from .dsl import Array, Buffer, Expr, Register, cast, fma, let, like, load, loop, splat, store, sweep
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
    pages: Buffer
    table: Expr
    head: Expr
    lanes: int

    def page(self, number: Expr) -> Expr:
        return let(dsl.index(load(self.pages, self.table + number)))

    def locate(self, entry: Expr) -> tuple[Expr, Expr]:
        return self.page(tirx.truncdiv(entry, PAGE)), let(tirx.truncmod(entry, PAGE))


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
    """`(threads, tokens, first_head, query, key, value, result, keys, values, pages, places, paths, too_old)`.

    The layer's heads start at `first_head` of the `pool_heads` in `keys` and `values`. The last four arguments are
    described in `plan.Io`.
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
        keys = Array((None, self.pool_heads, self.head_size, PAGE), self.cache)
        values = Array((None, self.pool_heads, PAGE, self.head_size), self.cache)
        tables = [Array((None, *inner), "int32") for inner in ((), (len(Place),), (MAX_STEP_TOKENS,), ())]
        return dsl.prim_func([None, None, None, *rows, keys, values, *tables], partial(self._body, isa))

    def _body(self, isa: Isa, threads: Expr, tokens: Expr, first_head: Expr, *buffers: Buffer) -> None:
        query, key, value, result, keys, values, pages, places, paths, too_old = buffers

        def place(token: Expr, field: Place) -> Expr:
            return let(dsl.index(load(places, token, int(field))))

        def sequence(token: Expr, head: Expr) -> _Sequence:
            return _Sequence(keys, values, pages, place(token, Place.TABLE), let(first_head + head), isa.lanes)

        for head in small_or_shared(self.kv_heads, threads, is_small=tokens <= _SERIAL_TOKENS):
            with loop(tokens) as token:
                self._append(sequence(token, head), place(token, Place.ENTRY), key, value, token, head)

        group = self.heads // self.kv_heads
        with shared_loop(self.kv_heads * tokens, threads) as task:
            head, token = let(tirx.truncdiv(task, tokens)), let(tirx.truncmod(task, tokens))
            cache, first = sequence(token, head), let(dsl.index(load(too_old, token)))
            entry, run, length = (place(token, field) for field in (Place.ENTRY, Place.RUN, Place.LENGTH))
            scores = dsl.scratch(min(group, _SUMS // PAGE), (tirx.truncdiv(entry, PAGE) + 2) * PAGE)
            for member, count in sweep(group, _SUMS // PAGE):
                columns = [let((head * group + member + offset) * self.head_size) for offset in range(count)]
                self._score(cache, scores, query, token, columns, first, entry)
                with loop(run, length) as step:
                    for row in range(count):
                        store(scores, row, step, value=load(scores, row, load(paths, token, step - run)))
                inverses = [self._exponentiate(scores, row, first, length) for row in range(count)]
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
        for column, count in sweep(self.head_size, 8):
            k, v = (
                let(self._narrow(load(source, token, where.start + head * self.head_size + column, count=count)))
                for source, where in ((key, self.key), (value, self.value))
            )
            store(cache.values, page, cache.head, line, column, value=v)
            for lane in range(count):
                store(cache.keys, page, cache.head, column + lane, line, value=dsl.part(k, lane, 1) if count > 1 else k)

    def _narrow(self, x: Expr) -> Expr:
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
            for row, offset, total in sums:
                score = total * like(self.scale / (self.softcap or 1), total)
                capped = functions.tanh(score) * like(self.softcap, score) if self.softcap else score
                store(scores, row, number * PAGE + offset, value=capped)

    @staticmethod
    def _exponentiate(scores: Buffer, row: int, first: Expr, length: Expr) -> Expr:
        """Turn the scores from `first` to `length` into softmax's numerators, and return one over their sum."""
        store(scores, row, length, value=splat(float("-inf"), PAGE))
        steps = let(tirx.truncdiv(length - first + 15, 16))
        greatest, total = Register(splat(float("-inf"), 16)), Register(splat(0, 16))
        with loop(steps) as step:
            greatest.value = tirx.Max(greatest.value, load(scores, row, first + step * 16, count=16))
        shift = let(splat(dsl.fold(tirx.Max, greatest.value), 16))
        with loop(steps) as step:
            weights = let(functions.exp(load(scores, row, first + step * 16, count=16) - shift))
            store(scores, row, first + step * 16, value=weights)
            total.value += weights
        return let(splat(1, 1) / dsl.fold(operator.add, total.value))

    @staticmethod
    def _mix_run(cache: _Sequence, scores: Buffer, sums: _Sums, start: Expr, first: Expr, run: Expr) -> None:
        """Add the values of the consecutive entries from `first` to `run`, a page at a time."""
        count = let(tirx.truncdiv(run + (PAGE - 1), PAGE))
        with loop(tirx.truncdiv(first, PAGE), count) as number:
            page, following = cache.page(number), cache.page(tirx.min(number + 1, count - 1))
            base = let(number * PAGE)
            with loop(tirx.max(first - base, 0), tirx.min(run - base, PAGE)) as line:
                for column in range(0, sums.width, 32):
                    dsl.prefetch(dsl.address(cache.values, following, cache.head, line, start + column))
                weights = [load(scores, row, base + line) for row in range(sums.rows)]
                sums.add(weights, cache.values, (page, cache.head, line), start)
