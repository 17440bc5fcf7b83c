"""Attention and pooling for encoders, whose steps hold whole texts.

Attention takes a block of one text's queries at a time, a query to a lane, so the softmax needs no sum across lanes.
Keys come in segments, each of which rescales the sums so far (Milakov and Gimelshein, 2018). A segment is first copied
out of the projection's wide rows, which would evict each other from the caches, and then serves a tile of several
blocks. No lane depends on another, so no text's bits depend on its batch.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial

from tvm import tirx

from . import dsl, functions
from .dsl import Array, Buffer, Columns, Expr, Register, cast, fma, let, like, load, loop, splat, store, sweep, when
from .formats import Floats
from .isa import Isa
from .sharing import shared_loop
from .sums import Sums

_SEGMENT = 60
"""Keys that, with their values and scores, about fit the L1 cache."""
_HIDDEN = -1e30
"""The score of a key that is out of sight. It is finite, since a query may see nothing of a whole segment."""
_STARTS = Array((None, 1), "int32")
"""Each text's first token, and then the number of tokens."""


def _start(starts: Buffer, text: Expr) -> Expr:
    return dsl.index(load(starts, text, 0))


@dataclass(frozen=True)
class _Block:
    """Queries of one head, from token `first` on, in the text from `start` to `stop`."""

    head: Expr
    first: Expr
    start: Expr
    stop: Expr
    lanes: int

    @property
    def size(self) -> int:
        return 2 * self.lanes

    @property
    def rows_at_once(self) -> int:
        """Of sums, each two registers wide."""
        return 10 if self.lanes == 16 else 6


@dataclass(frozen=True)
class EncoderAttention:
    """`(threads, texts, starts, query, key, value, result, bias)`. The last is left out if there is no `bias`."""

    heads: int
    kv_heads: int
    head_size: int
    scale: float
    softcap: float | None
    behind: int | None
    ahead: int | None
    bias: Floats | None
    query: Columns
    key: Columns
    value: Columns
    result: Columns

    def build(self, isa: Isa) -> tirx.PrimFunc:
        rows = [Array((None, columns.stride)) for columns in (self.query, self.key, self.value, self.result)]
        bias = self.bias.arrays if self.bias else ()
        return dsl.prim_func([None, None, _STARTS, *rows, *bias], partial(self._body, isa.lanes))

    @property
    def _tile(self) -> int:
        """The queries that share a copy of the keys and values. Their sums lie on the stack."""
        return 128 if self.head_size <= 128 else 32

    def _body(self, lanes: int, threads: Expr, texts: Expr, starts: Buffer, *buffers: Buffer) -> None:
        def first_tile(text: Expr) -> Expr:
            """Numbering tiles this way needs no table, and leaves at most one unused for each text."""
            return tirx.truncdiv(_start(starts, text), self._tile) + text

        with shared_loop(first_tile(texts) * self.heads, threads) as task:
            head, number = let(tirx.truncdiv(task, first_tile(texts))), let(tirx.truncmod(task, first_tile(texts)))
            text = Register(dsl.index(0))
            with dsl.repeat_while(first_tile(text.value + 1) <= number):
                text.value += 1
            start, stop = let(_start(starts, text.value)), let(_start(starts, text.value + 1))
            first = let(start + (number - first_tile(text.value)) * self._tile)
            with when(first < stop):
                self._attend(_Block(head, first, start, stop, lanes), *buffers)

    def _attend(self, tile: _Block, query: Buffer, key: Buffer, value: Buffer, result: Buffer, *bias: Buffer) -> None:
        """`tile` is its first block. A block's state has its queries, its sums, and two rows for the softmax."""
        size, width, last = tile.size, self.head_size, let(tirx.min(tile.first + self._tile, tile.stop))
        states = dsl.scratch(self._tile // size, 2 * width + 2, size)
        blocks = let(dsl.ceil_div(last - tile.first, size))
        keys, values = (dsl.scratch(_SEGMENT + tile.rows_at_once, width) for _ in range(2))

        @contextmanager
        def each_block() -> Iterator[tuple[_Block, Buffer]]:
            with loop(blocks) as number:
                state = dsl.buffer_at(let(dsl.address(states, number, 0, 0)), (2 * width + 2, size), "float32")
                yield replace(tile, first=let(tile.first + number * size)), state

        with each_block() as (block, state):
            self._begin(block, state, query)
        shared = let(tirx.truncdiv(tile.head, self.heads // self.kv_heads) * width)
        oldest = tile.start if self.behind is None else let(tirx.max(tile.start, tile.first - self.behind))
        end = tile.stop if self.ahead is None else let(tirx.min(tile.stop, last + self.ahead))
        with loop(dsl.ceil_div(end - oldest, _SEGMENT)) as segment:
            base = let(oldest + segment * _SEGMENT)
            count = let(tirx.min(end - base, _SEGMENT))
            # The last row is repeated to fill the registers.
            with loop(dsl.ceil_div(count, tile.rows_at_once) * tile.rows_at_once) as row:
                token = let(base + tirx.min(row, count - 1))
                for copy, source, columns in ((keys, key, self.key), (values, value, self.value)):
                    for column, n in sweep(width, 16):
                        dsl.prefetch(dsl.address(source, token, columns.start + shared + column) + 32 * columns.stride)
                        store(copy, row, column, value=load(source, token, columns.start + shared + column, count=n))
            with each_block() as (block, state):
                scores = dsl.scratch(_SEGMENT + tile.rows_at_once, size)
                self._score(block, state, keys, count, scores)
                self._adjust(block, base, count, scores, *bias)
                self._mix(block, state, values, count, scores, self._exponentiate(block, state, count, scores))
        with each_block() as (block, state):
            self._finish(block, state, result)

    def _begin(self, block: _Block, state: Buffer, query: Buffer) -> None:
        size, width, own = block.size, self.head_size, let(self.query.start + block.head * self.head_size)
        with loop(size) as lane:  # Lanes past the text's end repeat its last query.
            token = let(tirx.min(block.first + lane, block.stop - 1))
            with loop(width) as column:
                store(state, column, lane, value=load(query, token, own + column))
        with loop(width) as column:
            store(state, column, 0, value=load(state, column, 0, count=size) * splat(self.scale, size))
            store(state, width + column, 0, value=splat(0, size))
        store(state, 2 * width, 0, value=splat(_HIDDEN, size))
        store(state, 2 * width + 1, 0, value=splat(0, size))

    def _score(self, block: _Block, state: Buffer, keys: Buffer, count: Expr, scores: Buffer) -> None:
        """A row of scores for each of `count` keys."""
        rows = block.rows_at_once
        with loop(dsl.ceil_div(count, rows)) as group:
            sums = Sums(rows, block.size, block.lanes)
            with loop(self.head_size) as column:
                sums.add([load(keys, group * rows + row, column) for row in range(rows)], state, (column,), 0)
            for row, lane, part in sums:
                store(scores, group * rows + row, lane, value=part)

    def _mix(self, block: _Block, state: Buffer, values: Buffer, count: Expr, weights: Buffer, fading: Expr) -> None:
        for column, width in sweep(self.head_size, block.rows_at_once):
            sums, at = Sums(width, block.size, block.lanes), let(self.head_size + column)
            with loop(count) as row:
                sums.add([load(values, row, column + x) for x in range(width)], weights, (row,), 0)
            for row, lane, part in sums:
                earlier = load(state, at + row, lane, count=block.lanes)
                store(state, at + row, lane, value=fma(earlier, dsl.part(fading, lane, block.lanes), part))

    def _finish(self, block: _Block, state: Buffer, result: Buffer) -> None:
        size, width, own = block.size, self.head_size, let(self.result.start + block.head * self.head_size)
        inverse = let(splat(1, size) / load(state, 2 * width + 1, 0, count=size))
        with loop(width, 2 * width) as row:
            store(state, row, 0, value=load(state, row, 0, count=size) * inverse)
        with loop(tirx.min(block.stop - block.first, size)) as lane, loop(width) as column:
            store(result, block.first + lane, own + column, value=load(state, width + column, lane))

    def _adjust(self, block: _Block, base: Expr, count: Expr, scores: Buffer, bias: Buffer | None = None) -> None:
        """Applies the soft cap, and what depends on the distance from a key to a query: the bias and the mask."""
        size, by_distance = block.size, dsl.scratch(_SEGMENT + block.size)
        depends_on_distance = self.bias or self.behind is not None or self.ahead is not None
        if depends_on_distance:
            with loop(count + size - 1) as place:
                store(by_distance, place, value=self._added(block, let(block.first - base - count + 1 + place), bias))
        if depends_on_distance or self.softcap:
            with loop(count) as row:
                score = load(scores, row, 0, count=size)
                if self.softcap:
                    score = functions.tanh(score * like(1 / self.softcap, score)) * like(self.softcap, score)
                if depends_on_distance:
                    score += load(by_distance, count - 1 - row, count=size)
                store(scores, row, 0, value=score)

    def _added(self, block: _Block, distance: Expr, bias: Buffer) -> Expr:
        added = splat(0, 1)
        if self.bias:
            reach = self.bias.shape[1] // 2
            added = self.bias.read(bias, block.head, tirx.max(tirx.min(distance, reach), -reach) + reach)
        if self.behind is not None:
            added = tirx.Select(distance > self.behind, splat(_HIDDEN, 1), added)
        return added if self.ahead is None else tirx.Select(distance < -self.ahead, splat(_HIDDEN, 1), added)

    def _exponentiate(self, block: _Block, state: Buffer, count: Expr, scores: Buffer) -> Expr:
        """Turns scores into softmax's numerators. Returns the factor by which those of earlier segments shrink."""
        at = 2 * self.head_size
        greatest, total = (Register(load(state, at + row, 0, count=block.size)) for row in range(2))
        before = let(greatest.value)
        with loop(count) as row:
            greatest.value = tirx.Max(greatest.value, load(scores, row, 0, count=block.size))
        fading = let(functions.exp(before - greatest.value))
        total.value *= fading
        with loop(count) as row:
            weights = let(functions.exp(load(scores, row, 0, count=block.size) - greatest.value))
            total.value += weights
            store(scores, row, 0, value=weights)
        store(state, at, 0, value=greatest.value)
        store(state, at + 1, 0, value=total.value)
        return fading


@dataclass(frozen=True)
class Pooling:
    """`(threads, texts, starts, pooled, x, result)`."""

    kind: str
    width: int
    x: Columns
    result: Columns

    def build(self, isa: Isa) -> tirx.PrimFunc:
        rows = [Array((None, columns.stride)) for columns in (self.x, self.result)]
        return dsl.prim_func([None, None, _STARTS, Array((None, 1)), *rows], self._body)

    def _body(self, threads: Expr, texts: Expr, starts: Buffer, pooled: Buffer, x: Buffer, result: Buffer) -> None:
        with shared_loop(texts, threads) as text:
            start, stop = let(_start(starts, text)), let(_start(starts, text + 1))
            first = Register(start)
            with dsl.repeat_while(tirx.all(first.value < stop - 1, load(pooled, first.value, 0) < splat(0.5, 1))):
                first.value += 1
            for column, count in sweep(self.width, 64):
                read = partial(self._read, x, column, count)
                row = let(self._pooled(read, start, let(first.value), stop))
                with loop(start, stop) as token:
                    store(result, token, self.result.start + column, value=row)

    def _read(self, x: Buffer, column: Expr, count: int, token: Expr) -> Expr:
        return load(x, token, self.x.start + column, count=count)

    def _pooled(self, read: partial[Expr], start: Expr, first: Expr, stop: Expr) -> Expr:
        if self.kind in ("cls", "lasttoken"):
            return read(first if self.kind == "cls" else stop - 1)
        if self.kind == "max":
            greatest = Register(read(first))
            with loop(first, stop) as token:
                greatest.value = tirx.Max(greatest.value, read(token))
            return greatest.value
        total, weights = Register(like(0, read(first))), Register(splat(0, 1))
        lanes = dsl.lanes(total.value)
        with loop(first, stop) as token:
            weight = let(cast(token - start + 1, "float32")) if self.kind == "weightedmean" else splat(1, 1)
            total.value = fma(read(token), splat(weight, lanes), total.value)
            weights.value += weight
        divisor = tirx.sqrt(weights.value) if self.kind == "mean_sqrt_len_tokens" else weights.value
        return total.value / splat(divisor, lanes)
