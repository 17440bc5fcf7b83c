"""Chooses the pages that sparse attention reads, as `infopt.ir.ops.sparse_attention` defines them.

The candidates end more than a step's tokens back, so they were cached before the step. Both kernels have a grid of
tokens by key-value heads, and do nothing for a token that skips no page.
"""

import math
import operator
from dataclasses import dataclass

from tvm import tirx

from infopt.ir.ops.sparse_attention import RECENT

from ...pages import PAGE
from ..pages import GREATEST_LEVEL, ZERO_POINT, CacheFormat, Line
from ..plan import Column
from . import dsl, functions
from .dsl import WARP, Expr, Memory, Register, cast, let, loop, select, when, wide
from .paging import Head, Tokens, element

_THREADS = 256


@dataclass(frozen=True)
class PageChoice:
    kv_heads: int
    group: int
    pages: int
    most_pages: int
    """Of a sequence."""

    def stop(self, tokens: Tokens, token: Expr) -> Expr:
        """The candidates are the pages from 1 to here. It is 0 if all of them are read."""
        stop = let((tokens.field(token, Column.LENGTH) - RECENT) // PAGE)
        return let(select(stop - 1 > self.pages, stop, 0))

    def flags(self, chosen: Expr, token: Expr, kv_head: Expr) -> Memory:
        return dsl.memory_at(chosen + wide((token * self.kv_heads + kv_head) * self.most_pages), "uint8")

    def estimates(self, address: Expr) -> Memory:
        """`[group, pages]`, for this block's token and head."""
        first = wide(dsl.block(0) * self.kv_heads + dsl.block(1)) * (4 * self.group * self.most_pages)
        return dsl.memory_at(address + first, "float32", self.most_pages)

    def is_read(self, tokens: Tokens, token: Expr, kv_head: Expr, number: Expr, chosen: Expr) -> Expr:
        is_candidate = tirx.all(number > 0, number < self.stop(tokens, token))
        return dsl.guarded(is_candidate, cast(self.flags(chosen, token, kv_head)[number], "int32"), 1) > 0


@dataclass(frozen=True)
class EstimatePages:
    """Each candidate's best score, on a few of the keys' columns. The grid's last axis shares out the pages."""

    choice: PageChoice
    format: CacheFormat
    scale: float
    columns: int
    query_stride: int
    table_width: int
    threads = _THREADS

    def body(self, table: Expr, queries: Expr, spread: Expr, estimates: Expr, *layer: Expr) -> None:
        tokens, token, size = Tokens(table, self.table_width), dsl.block(0), self.format.head_size
        cache, warps = Head(self.format, layer, dsl.block(1)), _THREADS // WARP
        first = token * self.query_stride + cache.number * self.choice.group * size
        query = dsl.memory_at(queries + wide(4 * first), "float32", size)
        dsl.start_next_kernel()
        dsl.wait_for_inputs()
        with when((stop := self.choice.stop(tokens, token)) > 0):
            columns = self._choose_columns(query, dsl.memory_at(spread + wide(4 * cache.number * size)))
            with loop(1 + dsl.block(2) * warps + dsl.warp(), stop, let(dsl.blocks(2) * warps)) as number:
                page = tokens.page(tokens.field(token, Column.TABLE), number)
                keys, unit = cache.elements(Line.KEYS, page), 2.0 ** self.format.exponents[Line.KEYS]
                unit = cache.scales(page)[Line.KEYS, dsl.lane()] / GREATEST_LEVEL if self.format.is_int8 else unit
                with loop(self.choice.group) as member:
                    score = Register(0.0)
                    with loop(self.columns) as rank:
                        key = keys[element(Line.KEYS, dsl.lane(), column := let(columns[rank]))]
                        key = cast(key, "float32") - ZERO_POINT if self.format.is_int8 else dsl.low_half(key)
                        score.value += query[member, column] * key
                    best = dsl.warp_reduce(tirx.max, score.value * unit * self.scale)
                    with when(dsl.lane() == 0):
                        self.choice.estimates(estimates)[member, number] = best

    def _choose_columns(self, query: Memory, spread: Memory) -> Memory:
        """Those that move the group's scores most. They are compared by their bits, so that even NaNs have an order."""
        size = self.format.head_size
        powers, columns = dsl.shared(size, element="int32"), dsl.shared(self.columns, element="int32")
        for column in dsl.strided(size, _THREADS):
            power = Register(0.0)
            with loop(self.choice.group) as member:
                power.value += query[member, column] * query[member, column]
            powers[column] = dsl.bitcast(let(power.value * spread[column] * spread[column]), "int32")
        dsl.barrier()
        for column in dsl.strided(size, _THREADS):
            rank = Register(0)
            with loop(size) as other:
                is_tied = tirx.all(powers[other] == powers[column], other < column)
                rank.value += cast(tirx.any(powers[other] > powers[column], is_tied), "int32")
            with when(rank.value < self.columns):
                columns[rank.value] = column
        dsl.barrier()
        return columns


@dataclass(frozen=True)
class ChoosePages:
    """Flags the candidates that have the greatest shares of the group's softmaxes."""

    choice: PageChoice
    table_width: int
    threads = _THREADS

    def body(self, table: Expr, estimates: Expr, chosen: Expr) -> None:
        stop, scores = self.choice.stop(Tokens(table, self.table_width), dsl.block(0)), self.choice.estimates(estimates)
        index_bits = self.choice.most_pages.bit_length()

        def candidates() -> Expr:
            return loop(1 + dsl.thread(), stop, _THREADS)

        def key(number: Expr) -> Expr:
            share = dsl.bitcast(let(tirx.abs(scores[0, number])), "int32")
            return (wide(share) << index_bits) + wide(2**index_bits - 1 - number)

        dsl.start_next_kernel()
        dsl.wait_for_inputs()
        with when(stop > 0):
            with loop(self.choice.group, unroll=False) as member:  # The shares replace the first query's scores.
                greatest, total = Register(-math.inf), Register(0.0)
                with candidates() as number:
                    greatest.value = tirx.max(greatest.value, scores[member, number])
                top = dsl.block_reduce(tirx.max, greatest.value, _THREADS)
                with candidates() as number:
                    total.value += functions.exp(scores[member, number] - top)
                whole = dsl.block_reduce(operator.add, total.value, _THREADS)
                with candidates() as number:
                    share = functions.exp(scores[member, number] - top) / whole
                    scores[0, number] = select(member > 0, scores[0, number], 0.0) + share

            least = Register(wide(0))  # Of the chosen keys, found bit by bit.
            with loop(31 + index_bits, unroll=False) as bit:
                tried, count = let(least.value + (wide(1) << wide(30 + index_bits - bit))), Register(0)
                with candidates() as number:
                    count.value += cast(key(number) >= tried, "int32")
                is_enough = dsl.block_reduce(operator.add, count.value, _THREADS) >= self.choice.pages
                least.value = select(is_enough, tried, least.value)
            with candidates() as number:
                self.choice.flags(chosen, dsl.block(0), dsl.block(1))[number] = key(number) >= least.value
