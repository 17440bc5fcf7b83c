"""Attention over the paged cache, on tensor cores, for prompts, decoding, trees and batches alike.

A block takes a tile of 16 queries: the heads that share a key-value head, for neighbouring tokens of one span. Its
warps take the pages in turns, each with a running softmax of its own (FlashAttention, Dao et al., 2022). In a small
step several blocks share a long context, and the last to finish merges their results (Flash-Decoding, Dao et al.,
2023). Keys and values go straight from memory into `mma`, whose lane `4 * g + t` scores entries `8t` to `8t + 7`.
"""

import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from tvm import tirx

from ...pages import PAGE
from ..pages import GREATEST_LEVEL, ZERO_POINT, CacheFormat, Line
from ..plan import CHUNK, TILE, Column
from ..tuning import AttentionShape
from . import dsl, formats
from .dsl import WARP, Expr, Memory, let, loop, select, unrolled, when, wide
from .formats import Output
from .functions import LOG2_E
from .page_choice import PageChoice
from .paging import Head, Tokens

_MOST_COLUMNS = 128
"""Of the values, that one block has registers for. The blocks of a wider head each compute the same scores."""
_LEAST = -1e30
_HALVES = range(2)
"""A lane has two of a tile's queries: numbers `g` and `g + 8`."""


@dataclass(frozen=True)
class _Query:
    is_real: Expr
    """Past the end of a span or a group, a row of the tile repeats another one and sees nothing."""
    token: Expr
    head: Expr


@dataclass(frozen=True)
class _Softmax:
    """A lane's part of a running softmax for its two queries, with scores in units of log 2."""

    greatest: Memory
    totals: Memory
    sums: Memory
    """`[octets of columns, 4]`, as `mma` has them."""


@dataclass(frozen=True)
class Attention:
    """Its grid is tokens, by `tiles`, by parts of the context. A block ends at once unless its token starts a tile."""

    format: CacheFormat
    heads: int
    scale: float
    softcap: float | None
    has_sinks: bool
    choice: PageChoice | None
    table_width: int
    window: int
    """The column of the table that has the first entry that a token sees."""
    shape: AttentionShape
    output: Output

    @property
    def threads(self) -> int:
        return WARP * self.shape.warps

    @property
    def columns(self) -> int:
        """Of the result, for one block."""
        return min(self.format.padded_size, _MOST_COLUMNS)

    @property
    def slices(self) -> int:
        return -(-self.format.padded_size // self.columns)

    @property
    def tiles(self) -> int:
        return self.format.kv_heads * -(-self._group // TILE) * self.slices

    @property
    def _group(self) -> int:
        return self.heads // self.format.kv_heads

    @property
    def _members(self) -> int:
        """The heads of one token in a tile."""
        return min(self._group, TILE)

    def body(self, table: Expr, queries: Expr, result: Expr, partials: Expr, counters: Expr, *tensors: Expr) -> None:
        """`tensors` has the layer's cache, then any sinks, then any chosen pages."""
        tokens, first, most = Tokens(table, self.table_width), dsl.block(0), TILE // self._members
        kv_head, rest = let(dsl.block(1) % self.format.kv_heads), let(dsl.block(1) // self.format.kv_heads)
        start, member = let(rest % self.slices * self.columns), let(rest // self.slices * TILE)
        count = let(tirx.min(tokens.field(first, Column.REST), most))

        def query(row: Expr) -> _Query:
            own, head = let(row // self._members), let(member + row % self._members)
            token, clamped = first + tirx.min(own, count - 1), tirx.min(head, self._group - 1)
            return _Query(
                let(tirx.all(own < count, head < self._group)), let(token), let(kv_head * self._group + clamped)
            )

        def finish(row: Expr, column: Expr, greatest: Expr, total: Expr, value: Expr) -> None:
            own = query(row)
            if self.has_sinks:
                total = total + dsl.exp2(dsl.memory_at(tensors[len(Line)])[own.head] * LOG2_E - greatest)
            unit = 1 / GREATEST_LEVEL if self.format.is_int8 else 2.0 ** self.format.exponents[Line.VALUES]
            with when(start + column < (size := self.format.head_size)):
                place = let(own.head * size + start + column)
                self.output.write(result, self.heads * size, own.token, place, value * unit / total)

        dsl.start_next_kernel()
        with when((tokens.field(first, Column.ENTRY) - tokens.field(first, Column.CACHED)) % most == 0):
            own = [query(let(dsl.lane() // 4 + 8 * half)) for half in _HALVES]
            oldest = dsl.warp_reduce(tirx.min, tirx.min(*(tokens.field(x.token, self.window) for x in own)))
            pages = let(oldest // PAGE), let(tokens.field(first + count - 1, Column.ENTRY) // PAGE + 1)
            wanted = dsl.ceil_div(pages[1] - pages[0], self.shape.warps * self.shape.least_pages)
            with when(dsl.block(2) < (parts := let(tirx.min(wanted, dsl.blocks(2))))):
                cache = Head(self.format, tensors[: len(Line)], kv_head)
                softmax = self._attend(cache, tokens, own, queries, tensors[-1], pages, parts, start)
                rows = let(
                    tirx.min(count * self._members, self._group - member) if most == 1 else count * self._members
                )

                def record(row: Expr) -> Expr:
                    own = query(row)
                    return let(((own.token * self.heads + own.head) * self.slices + rest % self.slices) * dsl.blocks(2))

                stored = dsl.memory_at(partials, "float32", self.columns + 2)
                for row, column, *merged in self._merge_warps(softmax, rows):
                    with when(parts == 1):
                        finish(row, column, *merged)
                    with when(parts > 1):
                        stored[record(row) + dsl.block(2), column] = merged[2]
                        with when(column < 2):
                            stored[record(row) + dsl.block(2), self.columns + column] = select(column == 0, *merged[:2])
                counter = dsl.memory_at(counters, "int32").pointer(first * self.tiles + dsl.block(1))
                with when(parts > 1), when(dsl.arrives_last(counter, parts)):
                    for row, column in self._items(rows):
                        at = record(row)
                        finish(row, column, *self._merged(parts, lambda part, x, at=at: stored[at + part, x], column))

    def _attend(
        self,
        cache: Head,
        tokens: Tokens,
        own: Sequence[_Query],
        queries: Expr,
        chosen: Expr,
        pages: tuple[Expr, Expr],
        parts: Expr,
        start: Expr,
    ) -> _Softmax:
        table, stride = tokens.field(dsl.block(0), Column.TABLE), let(parts * self.shape.warps)
        first, chunks = let(pages[0] + dsl.block(2) * self.shape.warps + dsl.warp()), -(-self.format.head_size // CHUNK)
        softmax = _Softmax(dsl.local(2), dsl.local(2, zeroed=True), dsl.local(self.columns // 8, 4, zeroed=True))
        softmax.greatest[0] = softmax.greatest[1] = _LEAST
        rows = [formats.activations(queries, x.token * self.heads + x.head, chunks) for x in own]
        last = let(dsl.warp_reduce(tirx.max, tirx.max(*(tokens.field(x.token, Column.ENTRY) for x in own))))

        upcoming = dsl.local(3, element="int32", zeroed=True)  # The next page, and what each query sees of it.

        def look_ahead(number: Expr) -> None:
            with when(number < pages[1]):
                upcoming[2] = page = tokens.page(table, number)
                for half, query in enumerate(own):
                    upcoming[half] = self._visible(tokens, query, number)
                for part in () if self.choice else (Line.KEYS, Line.VALUES):
                    dsl.prefetch(cache.address(part, page), self.format.head_bytes(part), dsl.lane(), WARP)

        look_ahead(first)
        dsl.wait_for_inputs()
        with loop(first, pages[1], stride, unroll=False) as number:
            *visible, page = (let(upcoming[index]) for index in range(3))
            look_ahead(let(number + stride))
            if self.choice:
                are_read = (self.choice.is_read(tokens, x.token, cache.number, number, chosen) for x in own)
                visible = [let(select(is_read, bits, 0)) for is_read, bits in zip(are_read, visible, strict=True)]
            with when(dsl.warp_any(visible[0] | visible[1] != 0)):
                weights = self._weigh(softmax, self._score(cache, page, rows), visible, cache, page)
                self._mix(softmax.sums, weights, cache, page, start, let(last + 1 - number * PAGE))
        return softmax

    def _visible(self, tokens: Tokens, query: _Query, number: Expr) -> Expr:
        """A bit for each of the lane's eight entries of a page."""
        base = let(number * PAGE + dsl.lane() % 4 * 8)
        first, stop = tokens.field(query.token, self.window), tokens.field(query.token, Column.ENTRY) + 1
        word = let(number - tokens.field(query.token, Column.CACHED) // PAGE)
        on_path = select(word < 0, -1, tokens.field(query.token, Column.PATH + tirx.max(word, 0)))
        return select(query.is_real, _bits_below(stop - base) & ~_bits_below(first - base) & on_path >> base % PAGE, 0)

    def _score(self, cache: Head, page: Expr, queries: Sequence[Expr]) -> Memory:
        """`[4, 4]`: entry `j` of the lane's query `half` is at `[j % 4, 2 * half + j // 4]`."""
        lane, scores, pairs = dsl.lane(), dsl.local(4, 4, zeroed=True), self.format.padded_size // 2
        keys, chunks = cache.address(Line.KEYS, page), -(-self.format.head_size // CHUNK)
        with unrolled(chunks) if chunks <= 2 else loop(chunks, unroll=False) as chunk:
            own = dsl.local(2, 8, element="int32")
            for half in _HALVES:
                formats.fetch_activations(queries[half], chunk, own, half)
            # A query's padding is zero, so any pair of the keys will do there.
            wanted = (chunk * (CHUNK // 2) + lane % 4 * 8 + pair for pair in range(8))
            numbers = (tirx.min(x, pairs - 1) if 2 * pairs % CHUNK else x for x in wanted)
            words = [self._eight(keys, let(number * (2 * PAGE) + lane // 4 * 8)) for number in numbers]
            for step in range(4):
                a = [own[half, 2 * step + pair] for pair in range(2) for half in _HALVES]
                for tile in range(4):
                    dsl.mma(scores.pointer(tile, 0), a, [words[2 * step][tile], words[2 * step + 1][tile]])
        return scores

    def _weigh(self, softmax: _Softmax, scores: Memory, visible: Sequence[Expr], cache: Head, page: Expr) -> Memory:
        """Takes a page's scores into the softmax. Returns each query's eight weights."""
        weights, first = dsl.local(2, 8), let(dsl.lane() % 4 * 8)
        is_int8, scales = self.format.is_int8, cache.scales(page)
        unit = self.scale * (1 / GREATEST_LEVEL if is_int8 else 2.0 ** self.format.exponents[Line.KEYS])
        for half in _HALVES:
            greatest = dsl.Register(softmax.greatest[half])
            with unrolled(8) as entry:
                score = scores[entry % 4, 2 * half + entry // 4] * unit
                score = score * scales[Line.KEYS, first + entry] if is_int8 else score
                score = tirx.tanh(score * (1 / self.softcap)) * float(self.softcap) if self.softcap else score
                weights[half, entry] = select(visible[half] >> entry & 1 == 1, score * LOG2_E, _LEAST)
                greatest.value = tirx.max(greatest.value, weights[half, entry])
            top = dsl.warp_reduce(tirx.max, greatest.value, 4)
            factor = dsl.exp2(softmax.greatest[half] - top)
            softmax.greatest[half], softmax.totals[half] = top, softmax.totals[half] * factor
            with unrolled(self.columns // 8) as octet, unrolled(2) as column:
                softmax.sums[octet, 2 * half + column] *= factor
            with unrolled(8) as entry:
                weight, is_seen = dsl.exp2(weights[half, entry] - top), let(visible[half] >> entry & 1 == 1)
                softmax.totals[half] += select(is_seen, weight, 0.0)
                weight = weight * scales[Line.VALUES, first + entry] if is_int8 else weight
                weights[half, entry] = select(is_seen, weight, 0.0)
        return weights

    def _mix(self, sums: Memory, weights: Memory, cache: Head, page: Expr, start: Expr, written: Expr) -> None:
        """Past the `written` entries, a page has whatever its last owner left. That may be NaN, so it is masked."""
        lane, values = dsl.lane(), cache.address(Line.VALUES, page)
        pairs = [dsl.pack_halves(weights[half, 2 * n], weights[half, 2 * n + 1]) for n in range(4) for half in _HALVES]
        counts = [let(written - lane % 4 * 8 - 2 * pair) for pair in range(4)]
        masks = [let(select(count > 1, -1, select(count == 1, 0xFFFF, 0))) for count in counts]
        with unrolled(self.columns // 8) as octet:
            column = start + octet * 8 + lane // 4
            column = tirx.min(column, self.format.padded_size - 1) if self.format.padded_size % self.columns else column
            words = self._eight(values, let(column * PAGE + lane % 4 * 8))
            words = (
                words if self.format.is_int8 else [let(word & mask) for word, mask in zip(words, masks, strict=True)]
            )
            for step in range(2):
                dsl.mma(sums.pointer(octet, 0), pairs[4 * step : 4 * step + 4], words[2 * step : 2 * step + 2])

    def _eight(self, address: Expr, first: Expr) -> list[Expr]:
        """Eight neighbouring numbers of the cache, as four pairs of float16."""
        size, words = self.format.element_bytes, dsl.local(4, element="int32")
        dsl.load_words(words.pointer(0), address + wide(first) * size, 2 * size)
        if not self.format.is_int8:
            return [words[pair] for pair in range(4)]
        # Under the high byte of 1024, a byte is that much more than 1024.
        biased = (dsl.permute_bytes(words[n], dsl.halves_of(1024), x) for n in range(2) for x in (0x5150, 0x5352))
        return [dsl.subtract_halves(pair, dsl.halves_of(1024 + ZERO_POINT)) for pair in biased]

    def _items(self, rows: Expr) -> Iterator[tuple[Expr, Expr]]:
        for item in dsl.strided(rows * self.columns, self.threads):
            yield let(item // self.columns), let(item % self.columns)

    def _merge_warps(self, softmax: _Softmax, rows: Expr) -> Iterator[tuple[Expr, ...]]:
        """Yields each row and column of the tile, with the block's `_merged` results there."""
        lane, warp, stored = dsl.lane(), dsl.warp(), dsl.shared(self.shape.warps, TILE, self.columns + 2)
        for half in _HALVES:
            row, total = let(lane // 4 + 8 * half), dsl.warp_reduce(operator.add, softmax.totals[half], 4)
            with when(row < rows):
                with unrolled(self.columns // 8) as octet, unrolled(2) as column:
                    stored[warp, row, octet * 8 + lane % 4 * 2 + column] = softmax.sums[octet, 2 * half + column]
                with when(lane % 4 == 0):
                    stored[warp, row, self.columns], stored[warp, row, self.columns + 1] = softmax.greatest[half], total
        dsl.barrier()
        for row, column in self._items(rows):
            yield row, column, *self._merged(self.shape.warps, lambda part, x, row=row: stored[part, row, x], column)

    def _merged(self, parts: Expr | int, read: Callable[..., Expr], column: Expr) -> tuple[Expr, Expr, Expr]:
        """The greatest score, the total weight and one column's sum, from parts that end with their first two."""
        greatest, total, value = dsl.Register(_LEAST), dsl.Register(0.0), dsl.Register(0.0)
        with loop(parts) as part:
            own = let(read(part, self.columns))
            top = let(tirx.max(greatest.value, own))
            old, new = dsl.exp2(greatest.value - top), dsl.exp2(own - top)
            total.value = total.value * old + read(part, self.columns + 1) * new
            greatest.value, value.value = top, value.value * old + read(part, column) * new
        return greatest.value, total.value, value.value


def _bits_below(count: Expr) -> Expr:
    return (dsl.constant(1) << tirx.min(tirx.max(count, 0), 8)) - 1
