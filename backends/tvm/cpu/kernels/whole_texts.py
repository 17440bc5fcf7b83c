"""Attention and pooling for encoders, whose steps hold whole texts.

Attention takes a block of one text's queries at a time, a query to a lane. So keys and values are read where the
projection left them, and the softmax needs no sum across lanes. Keys come in segments, each of which rescales the sums
so far (Milakov and Gimelshein, 2018). No lane depends on another, so no text's bits depend on its batch.
"""

from dataclasses import dataclass
from functools import partial

from tvm import tirx

from . import dsl, functions
from .dsl import Array, Buffer, Columns, Expr, Register, cast, fma, let, like, load, loop, splat, store, sweep, when
from .formats import Floats
from .isa import Isa
from .sharing import shared_loop
from .sums import Sums

_SEGMENT = 128
"""Keys whose scores fit the L1 cache."""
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
        return 8 if self.lanes == 16 else 4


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

    def _body(self, lanes: int, threads: Expr, texts: Expr, starts: Buffer, *buffers: Buffer) -> None:
        size = 2 * lanes

        def first_block(text: Expr) -> Expr:
            """Numbering blocks this way needs no table, and leaves at most one unused for each text."""
            return tirx.truncdiv(_start(starts, text), size) + text

        with shared_loop(first_block(texts) * self.heads, threads) as task:
            number, text = let(tirx.truncdiv(task, self.heads)), Register(dsl.index(0))
            with dsl.repeat_while(first_block(text.value + 1) <= number):
                text.value += 1
            start, stop = let(_start(starts, text.value)), let(_start(starts, text.value + 1))
            first = let(start + (number - first_block(text.value)) * size)
            with when(first < stop):
                self._attend(_Block(let(tirx.truncmod(task, self.heads)), first, start, stop, lanes), *buffers)

    def _attend(self, block: _Block, query: Buffer, key: Buffer, value: Buffer, result: Buffer, *bias: Buffer) -> None:
        size, own = block.size, let(block.head * self.head_size)
        shared = let(tirx.truncdiv(block.head, self.heads // self.kv_heads) * self.head_size)
        queries, mixed = dsl.scratch(self.head_size, size), dsl.scratch(self.head_size, size)
        scores = dsl.scratch(_SEGMENT, size)
        with loop(size) as lane:  # Lanes past the text's end repeat its last query.
            token = let(tirx.min(block.first + lane, block.stop - 1))
            with loop(self.head_size) as column:
                store(queries, column, lane, value=load(query, token, self.query.start + own + column))
        with loop(self.head_size) as column:
            store(queries, column, 0, value=load(queries, column, 0, count=size) * splat(self.scale, size))
            store(mixed, column, 0, value=splat(0, size))
        oldest = block.start if self.behind is None else let(tirx.max(block.start, block.first - self.behind))
        end = block.stop if self.ahead is None else let(tirx.min(block.stop, block.first + size + self.ahead))
        greatest, total = Register(splat(_HIDDEN, size)), Register(splat(0, size))
        with loop(tirx.truncdiv(end - oldest + (_SEGMENT - 1), _SEGMENT)) as segment:
            base = let(oldest + segment * _SEGMENT)
            count = let(tirx.min(end - base, _SEGMENT))
            self._score(block, queries, key, let(self.key.start + shared), base, count, scores)
            self._adjust(block, base, count, scores, *bias)
            fading = self._exponentiate(block, count, scores, greatest, total)
            for column, width in sweep(self.head_size, block.rows_at_once):
                sums, at = Sums(width, size, block.lanes), let(self.value.start + shared + column)
                with loop(count) as row:
                    sums.add([load(value, base + row, at + x) for x in range(width)], scores, (row,), 0)
                for row, lane, part in sums:
                    earlier = load(mixed, column + row, lane, count=block.lanes)
                    store(mixed, column + row, lane, value=fma(earlier, dsl.part(fading, lane, block.lanes), part))
        inverse = let(splat(1, size) / total.value)
        with loop(self.head_size) as column:
            store(mixed, column, 0, value=load(mixed, column, 0, count=size) * inverse)
        with loop(tirx.min(block.stop - block.first, size)) as lane, loop(self.head_size) as column:
            store(result, block.first + lane, self.result.start + own + column, value=load(mixed, column, lane))

    def _score(
        self, block: _Block, queries: Buffer, key: Buffer, at: Expr, base: Expr, count: Expr, scores: Buffer
    ) -> None:
        """A row of scores for each of `count` keys from token `base` on. The last is repeated to fill the registers."""
        rows = block.rows_at_once
        with loop(tirx.truncdiv(count + (rows - 1), rows)) as group:
            tokens = [let(base + tirx.min(group * rows + row, count - 1)) for row in range(rows)]
            sums = Sums(rows, block.size, block.lanes)
            with loop(self.head_size) as column:
                sums.add([load(key, token, at + column) for token in tokens], queries, (column,), 0)
            for row, lane, part in sums:
                store(scores, group * rows + row, lane, value=part)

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

    @staticmethod
    def _exponentiate(block: _Block, count: Expr, scores: Buffer, greatest: Register, total: Register) -> Expr:
        """Turns scores into softmax's numerators. Returns the factor by which those of earlier segments shrink."""
        before = let(greatest.value)
        with loop(count) as row:
            greatest.value = tirx.Max(greatest.value, load(scores, row, 0, count=block.size))
        fading = let(functions.exp(before - greatest.value))
        total.value *= fading
        with loop(count) as row:
            weights = let(functions.exp(load(scores, row, 0, count=block.size) - greatest.value))
            total.value += weights
            store(scores, row, 0, value=weights)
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
