"""Chooses the pages that sparse attention reads, as `infopt.ir.ops.sparse_attention` defines them.

A page's keys are stored a column to a cache line, so scoring a few columns reads only those lines. The candidates end
more than a step's tokens back. So they were cached before the step, and a token in a tree or a batch chooses as it
would alone.
"""

import operator
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

from tvm import tirx

from infopt.ir.ops import sparse_attention
from infopt.ir.ops.sparse_attention import RECENT
from infopt.runtime.executor import MAX_STEP_TOKENS

from ...pages import PAGE, Pool
from ..plan import Place
from . import dsl, functions
from .dsl import Array, Buffer, Columns, Expr, Register, bitcast, cast, fma, index, let, like, load, loop, splat, store
from .formats import Floats
from .isa import Isa
from .sharing import shared_loop
from .sums import MOST_SUMS, Sums

assert sparse_attention.PAGE == PAGE and RECENT >= MAX_STEP_TOKENS

_LANES = 16
_PAGES_AHEAD = 3
"""The lines that are read lie scattered, so the CPU's own prefetchers cannot foresee them."""


def table_length(chosen: int) -> int:
    """Room for the first page, the chosen ones, the recent ones and those of the tree that the token is in."""
    return 1 + chosen + (RECENT + MAX_STEP_TOKENS) // PAGE + 2


def skipped_pages(places: Buffer, token: Expr, chosen: int) -> Expr:
    candidates = tirx.truncdiv(index(load(places, token, int(Place.LENGTH))) - RECENT, PAGE) - 1
    return let(tirx.max(candidates - chosen, 0))


@dataclass(frozen=True)
class ChoosePages:
    """`(threads, tokens, first_head, query, tables, pages, places, *pool, spread)`.

    For each token and key-value head it writes one of the `tables`: its slot's pages, without those that it skips.
    """

    heads: int
    kv_heads: int
    scale: float
    pages: int
    columns: int
    spread: Floats
    pool: Pool
    query: Columns

    def build(self, isa: Isa) -> tirx.PrimFunc:
        tables = [Array((None, *inner), "int32") for inner in ((), (), (len(Place),))]
        pool = [Array((None, *shape), kind) for shape, kind in self.pool.page_arrays]
        arrays = [Array((None, self.query.stride)), *tables, *pool, *self.spread.arrays]
        return dsl.prim_func([None, None, None, *arrays], partial(self._body, isa))

    @property
    def _group(self) -> int:
        return self.heads // self.kv_heads

    def _body(self, isa: Isa, threads: Expr, tokens: Expr, first_head: Expr, *buffers: Buffer) -> None:
        query, tables, pages, places, keys, _, *scales, spread = buffers
        with shared_loop(self.kv_heads * tokens, threads) as pair:
            head, token = let(tirx.truncdiv(pair, tokens)), let(tirx.truncmod(pair, tokens))
            source, entry = (let(index(load(places, token, int(field)))) for field in (Place.TABLE, Place.ENTRY))
            target = let((token * self.kv_heads + head) * table_length(self.pages))
            skipped = skipped_pages(places, token, self.pages)
            count = let(skipped + self.pages)
            estimates, shares = dsl.scratch(self._group, count + _LANES), dsl.scratch(count + _LANES)

            with loop(tirx.truncdiv(entry, PAGE) + 1 - skipped) as number:
                own = tirx.Select(number > 0, number + skipped, number)
                store(tables, target + number, value=load(pages, source + own))
            with dsl.when(skipped > 0):
                candidates = dsl.buffer_at(dsl.address(pages, source + 1), [count], "int32")
                columns, factors = self._choose_columns(dsl.Row(query, token, self.query.start), spread, head)
                with loop(count) as number:
                    page, upcoming = (
                        (let(index(load(candidates, tirx.min(number + ahead, count - 1)))), first_head + head)
                        for ahead in (0, _PAGES_AHEAD)
                    )
                    for member, best in self._best_scores(isa, columns, factors, keys, scales, page, upcoming):
                        store(estimates, member, number, value=best)
                self._sum_softmaxes(estimates, count, shares)
                for rank, number in _greatest(shares, count, self.pages):
                    store(tables, target + 1 + rank, value=load(candidates, number))

    def _choose_columns(self, query: dsl.Row, spread: Buffer, head: Expr) -> tuple[Buffer, Buffer]:
        """Those that move the group's scores most, and each query's scaled values there."""
        size = self.pool.head_size
        powers, first = dsl.scratch(size + _LANES), let(head * self._group * size)
        for column, count in dsl.sweep(size, _LANES):
            power = Register(splat(0, count))
            with loop(self._group) as member:
                value = let(query.read(first + member * size + column, count))
                power.value = fma(value, value, power.value)
            deviation = let(self.spread.read(spread, head * size + column, count=count))
            store(powers, column, value=power.value * deviation * deviation)
        columns, factors = dsl.scratch(self.columns, element="int64"), dsl.scratch(self.columns, self._group)
        for rank, column in _greatest(powers, index(size), self.columns):
            store(columns, rank, value=column)
            with loop(self._group) as member:
                store(factors, rank, member, value=query.read(first + member * size + column) * splat(self.scale, 1))
        return columns, factors

    def _best_scores(
        self,
        isa: Isa,
        columns: Buffer,
        factors: Buffer,
        keys: Buffer,
        scales: list[Buffer],
        page: tuple[Expr, Expr],
        upcoming: tuple[Expr, Expr],
    ) -> Iterator[tuple[Expr, Expr]]:
        """Each query of the group, with its greatest score in one head's `page`, counting only the `columns`."""
        for first, count in dsl.sweep(self._group, MOST_SUMS // PAGE):
            sums, best = Sums(count, PAGE, isa.lanes), dict[int, Expr]()
            with loop(self.columns) as rank:
                column = let(load(columns, rank))
                dsl.prefetch(dsl.address(keys, *upcoming, column, 0))
                sums.add([load(factors, rank, first + row) for row in range(count)], keys, (*page, column), 0)
            for row, offset, total in sums:
                if scales:
                    dsl.prefetch(dsl.address(scales[0], *upcoming, 0, offset))
                    total *= load(scales[0], *page, 0, offset, count=isa.lanes)
                best[row] = tirx.Max(best[row], total) if row in best else total
            yield from ((first + row, dsl.fold(tirx.Max, own)) for row, own in best.items())

    def _sum_softmaxes(self, estimates: Buffer, count: Expr, shares: Buffer) -> None:
        steps = let(dsl.ceil_div(count, _LANES))
        with loop(steps) as step:
            store(shares, step * _LANES, value=splat(0, _LANES))
        with loop(self._group) as member:
            row = dsl.Row(estimates, member)
            row.write(count, splat(float("-inf"), _LANES))
            greatest, total = Register(splat(float("-inf"), _LANES)), Register(splat(0, _LANES))
            with loop(steps) as step:
                greatest.value = tirx.Max(greatest.value, row.read(step * _LANES, _LANES))
            shift = let(splat(dsl.fold(tirx.Max, greatest.value), _LANES))
            with loop(steps) as step:
                row.write(step * _LANES, weights := let(functions.exp(row.read(step * _LANES, _LANES) - shift)))
                total.value += weights
            inverse = let(splat(splat(1, 1) / dsl.fold(operator.add, total.value), _LANES))
            with loop(steps) as step:
                so_far = load(shares, step * _LANES, count=_LANES)
                store(shares, step * _LANES, value=fma(row.read(step * _LANES, _LANES), inverse, so_far))


def _greatest(values: Buffer, count: Expr, k: int) -> Iterator[tuple[Expr, Expr]]:
    """Yields in a loop, for each of the `k` greatest `values`: how many came before it, and its index.

    Ties go to the lower index. Compared as integers, magnitudes keep their order, so the k-th is found bit by bit, with
    no branch. That also gives exactly `k` if there is a NaN.
    """
    store(values, count, value=splat(0, _LANES))

    def read(start: Expr, lanes: int) -> Expr:
        return let(bitcast(functions.absolute(load(values, start, count=lanes)), "int32"))

    def above(bound: Expr) -> Expr:
        found = Register(splat(0, _LANES, "int32"))
        with loop(dsl.ceil_div(count, _LANES)) as step:
            found.value += cast(read(step * _LANES, _LANES) > splat(bound, _LANES), "int32")
        return dsl.fold(operator.add, found.value)

    least = Register(splat(0, 1, "int32"))
    with loop(31) as bit:
        trial = let(least.value + tirx.shift_right(like(2**30, least.value), cast(bit, "int32")))
        least.value = tirx.Select(above(trial - 1) >= k, trial, least.value)
    ties, taken = Register(k - above(least.value)), Register(index(0))
    with loop(count) as number:
        value = read(number, 1)
        is_tie = let(tirx.EQ(value, least.value))
        with dsl.when(tirx.any(value > least.value, tirx.all(is_tie, ties.value > 0))):
            yield let(taken.value), number
            ties.value -= cast(is_tie, "int32")
            taken.value += 1
