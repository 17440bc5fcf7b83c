"""Attention over the paged cache, for chains, trees and several sequences at once.

A page holds `PAGE` entries of one sequence. Its keys are stored transposed, so that a query meets a whole page with no
horizontal sum. A token in a tree gathers its ancestors' scores to where they would lie in a chain before the softmax,
and so sums in the same order, and to the same bits, as if it had been decoded alone.

What a token sees is cut into segments of a fixed length. Each has a softmax of its own, and they are merged in order
(Flash-Decoding, Dao et al., 2023). So threads can share out one head's context without changing a bit.

Neighbouring tokens form a cohort, such as the samples of one prompt. A segment that all of them see in the same pages
is read from memory once, and their queries share its loads (Hydragen, Juravsky et al., 2024). No bit changes.

In int8, each key and each value has a scale of its own. It goes into the score or the weight, not the inner loops.

Sparse attention is the same kernel on shorter page tables, which `page_choice` writes for each token and head.
Cross-attention is the same kernel on the pages of a static state, to which it appends nothing.
"""

import itertools
import math
import operator
from dataclasses import dataclass
from functools import partial

from tvm import tirx

from infopt.runtime.executor import MAX_STEP_TOKENS

from ...pages import PAGE, Pool
from ..plan import Place
from . import dsl, functions
from .append import Append, HeadPages
from .dsl import Array, Buffer, Columns, Expr, Register, fma, let, like, load, loop, splat, store, sweep, when
from .formats import Floats
from .isa import Isa
from .page_choice import skipped_pages, table_length
from .sharing import shared_loop, small_or_shared
from .sums import MOST_SUMS, Sums

_SERIAL_TOKENS = 8
_SEGMENT = 8 * PAGE
_TASKS_PER_THREAD = 4
"""With fewer heads and tokens than this for each thread, the threads share out the segments too."""
_LARGEST_COHORT, _COHORT_FLOATS = 16, 2**15
"""Its partial results lie on the stack."""
_QUERIES_AT_ONCE = MOST_SUMS // PAGE
_TRAILER = 16
"""Columns after a partial result's weighted values. The first two are its greatest score and its weights' total."""


@dataclass(frozen=True)
class _Segment:
    """From `start` to `stop` of what a token sees: the first `run` entries of its slot, and then its row of `paths`."""

    token: Expr
    base: Expr
    """The entry whose score comes first in the scratch memory."""
    start: Expr
    stop: Expr
    run: Expr
    length: Expr
    """Of all that the token sees."""
    entry: Expr
    """The token's own."""
    paths: Buffer
    skipped: Expr
    """The entries that its page table leaves out. The other fields count without them, but `paths` with them."""

    def on_path(self, step: Expr) -> Expr:
        return let(dsl.index(load(self.paths, self.token, step - self.run)) - self.skipped)


@dataclass(frozen=True)
class _Query:
    token: Expr
    column: Expr
    """Its first, within the token's queries."""
    row: Expr
    """Of the partial results."""


@dataclass(frozen=True)
class Attention:
    """`(threads, tokens, first_head, query, result, pages, places, paths, too_old, *pool, key, value, sinks, bias)`.

    The four tables are described in `plan.Io`. The layer's heads start at `first_head` of the pool's `pool_heads`.
    The last four are each left out where it has none. With `chosen_pages`, `pages` has the tables of `ChoosePages`.
    """

    heads: int
    kv_heads: int
    head_size: int
    scale: float
    softcap: float | None
    cache: str
    pool_heads: int
    query: Columns
    result: Columns
    append: Append | None = None
    sinks: Floats | None = None
    bias: Floats | None = None
    chosen_pages: int | None = None

    def build(self, isa: Isa) -> tirx.PrimFunc:
        rows = [Array((None, columns.stride)) for columns in (self.query, self.result)]
        arrays = Pool(self.pool_heads, self.head_size, self.cache).page_arrays
        pool = [Array((None, *shape), kind) for shape, kind in arrays]
        tables = [Array((None, *inner), "int32") for inner in ((), (len(Place),), (MAX_STEP_TOKENS,), ())]
        new = [Array((None, x.stride)) for x in (self.append.key, self.append.value)] if self.append else []
        weights = [array for weight in (self.sinks, self.bias) if weight for array in weight.arrays]
        return dsl.prim_func([None, None, None, *rows, *tables, *pool, *new, *weights], partial(self._body, isa))

    def _body(self, isa: Isa, threads: Expr, tokens: Expr, first_head: Expr, *buffers: Buffer) -> None:
        query, result, pages, places, paths, too_old, keys, values, *rest = buffers
        optional = self.cache == "int8", self.append, self.append, self.sinks, self.bias
        scales, key, value, sinks, bias = (rest.pop(0) if is_given else None for is_given in optional)

        def skipped(token: Expr) -> Expr:
            return skipped_pages(places, token, self.chosen_pages) * PAGE if self.chosen_pages else dsl.index(0)

        def place(token: Expr, field: Place) -> Expr:
            return let(dsl.index(load(places, token, int(field))) - skipped(token))

        def sequence(token: Expr, head: Expr) -> HeadPages:
            own = self.chosen_pages
            table = let((token * self.kv_heads + head) * table_length(own)) if own else place(token, Place.TABLE)
            return HeadPages(keys, values, scales, pages, table, let(first_head + head), isa.lanes)

        if self.append:
            for head in small_or_shared(self.kv_heads, threads, is_small=tokens <= _SERIAL_TOKENS):
                with loop(tokens) as token:
                    self.append.write(sequence(token, head), place(token, Place.ENTRY), key, value, token, head)

        def segments(token: Expr) -> tuple[Expr, Expr]:
            first = dsl.index(load(too_old, token))
            return let(tirx.truncdiv(first, _SEGMENT)), let(tirx.truncdiv(place(token, Place.LENGTH) - 1, _SEGMENT) + 1)

        def segment(token: Expr, number: Expr) -> _Segment:
            base, first = let(number * _SEGMENT), dsl.index(load(too_old, token))
            start, stop = let(tirx.max(base, first)), let(tirx.min(base + _SEGMENT, place(token, Place.LENGTH)))
            run, length, entry = (place(token, field) for field in (Place.RUN, Place.LENGTH, Place.ENTRY))
            return _Segment(token, base, start, stop, run, length, entry, paths, skipped(token))

        pairs, most, shape = let(self.kv_heads * tokens), Register(dsl.index(1)), self._partial_shape
        with when(tirx.all(threads > 1, pairs < threads * _TASKS_PER_THREAD)), loop(tokens) as token:
            most.value = tirx.max(most.value, operator.sub(*reversed(segments(token))))
        parts = let(most.value)
        is_split = let(parts > 1)
        handed_over = dsl.scratch(tirx.Select(is_split, pairs * parts, dsl.index(1)), *shape)

        # As large as leaves each thread its tasks, and all of one size.
        largest = tirx.min(tirx.truncdiv(pairs, threads * _TASKS_PER_THREAD), self._largest_cohort)
        cohorts = let(dsl.ceil_div(tokens, let(tirx.max(largest, 1))))
        size = let(dsl.ceil_div(tokens, cohorts))

        def shared_segments(leader: Expr, end: Expr) -> Expr:
            """How many of their first segments these tokens see whole, and in the same pages."""
            common = Register(tirx.Select(end - leader > 1, place(leader, Place.RUN), dsl.index(0)))
            with loop(leader, end) as token:
                is_windowed = load(too_old, token) > 0
                common.value = tirx.Select(is_windowed, dsl.index(0), tirx.min(common.value, place(token, Place.RUN)))
                ours, theirs = place(token, Place.TABLE), place(leader, Place.TABLE)
                with when(ours != theirs), loop(let(tirx.truncdiv(common.value, PAGE))) as number:
                    with when(load(pages, ours + number) != load(pages, theirs + number)):
                        common.value = tirx.min(common.value, number * PAGE)
            return let(tirx.truncdiv(common.value, _SEGMENT))

        with shared_loop(self.kv_heads * cohorts * parts, threads) as task:
            pair, part = let(tirx.truncdiv(task, parts)), let(tirx.truncmod(task, parts))
            head, leader = let(tirx.truncdiv(pair, cohorts)), let(tirx.truncmod(pair, cohorts) * size)
            end, shared = let(tirx.min(leader + size, tokens)), dsl.index(0)
            own, all_merged = (dsl.scratch(self._largest_cohort * shape[0], shape[1]) for _ in range(2))

            def of_token(rows: Buffer, token: Expr) -> Buffer:
                return dsl.buffer_at(let(dsl.address(rows, (token - leader) * shape[0], 0)), shape, "float32")

            if self._largest_cohort > 1:
                with loop(shared := shared_segments(leader, end)) as number:
                    self._attend_together(sequence(leader, head), segment(leader, number), end, query, head, own)
                    with loop(leader, end) as token:
                        self._merge(of_token(all_merged, token), of_token(own, token), is_first=number == 0)
            with loop(leader, end) as token:
                cache, (first, stop), merged = sequence(token, head), segments(token), of_token(all_merged, token)
                where = tirx.Select(is_split, dsl.address(handed_over, task, 0, 0), dsl.address(own, 0, 0))
                partials, start = dsl.buffer_at(let(where), shape, "float32"), let(first + shared + part)
                with loop(start, tirx.Select(is_split, tirx.min(start + 1, stop), stop)) as number:
                    self._attend_alone(cache, segment(token, number), query, head, partials, bias)
                    with when(tirx.Not(is_split)):
                        self._merge(merged, partials, is_first=number == first)
                with when(tirx.Not(is_split)):
                    self._finish(merged, sinks, result, token, head)

        with when(is_split), shared_loop(pairs, threads) as pair:
            head, token = let(tirx.truncdiv(pair, tokens)), let(tirx.truncmod(pair, tokens))
            (first, stop), merged = segments(token), dsl.scratch(*shape)
            with loop(stop - first) as part:
                partials = dsl.buffer_at(dsl.address(handed_over, pair * parts + part, 0, 0), shape, "float32")
                self._merge(merged, partials, is_first=part == 0)
            self._finish(merged, sinks, result, token, head)

    @property
    def _group(self) -> int:
        """The queries that share a key-value head."""
        return self.heads // self.kv_heads

    @property
    def _partial_shape(self) -> tuple[int, int]:
        return self._group, self.head_size + _TRAILER

    @property
    def _largest_cohort(self) -> int:
        """Sparse attention has a table for each token, and a bias differs for each, so those share nothing."""
        fitting = max(_COHORT_FLOATS // math.prod(self._partial_shape), 1)
        return 1 if self.chosen_pages or self.bias else min(fitting, _LARGEST_COHORT)

    def _attend_alone(
        self, cache: HeadPages, segment: _Segment, query: Buffer, head: Expr, partials: Buffer, bias: Buffer | None
    ) -> None:
        """One segment's partial result for each query of a token's group."""
        for first, count in sweep(self._group, _QUERIES_AT_ONCE):
            rows = [let(first + offset) for offset in range(count)]
            queries = [_Query(segment.token, let((head * self._group + row) * self.head_size), row) for row in rows]
            self._attend(cache, segment, query, queries, partials, has_path=True, bias=bias)

    def _attend_together(
        self, cache: HeadPages, segment: _Segment, end: Expr, query: Buffer, head: Expr, partials: Buffer
    ) -> None:
        """The same for the tokens from the segment's own to `end`. The last query is repeated to fill the registers."""
        total = let((end - segment.token) * self._group)
        with loop(dsl.ceil_div(total, _QUERIES_AT_ONCE)) as number:
            queries = []
            for row in (let(tirx.min(number * _QUERIES_AT_ONCE + x, total - 1)) for x in range(_QUERIES_AT_ONCE)):
                token, member = let(segment.token + tirx.truncdiv(row, self._group)), tirx.truncmod(row, self._group)
                queries.append(_Query(token, let((head * self._group + member) * self.head_size), row))
            self._attend(cache, segment, query, queries, partials, has_path=False)

    def _attend(
        self,
        cache: HeadPages,
        segment: _Segment,
        query: Buffer,
        queries: list[_Query],
        partials: Buffer,
        has_path: bool,
        bias: Buffer | None = None,
    ) -> None:
        has_scales, base, count = cache.scales is not None, segment.base, len(queries)
        # After a row of scores for each query, int8 has one of the values' scales. A path may lead past the segment.
        scores = dsl.scratch(count + has_scales, _SEGMENT + MAX_STEP_TOKENS + 2 * PAGE)
        on_path = (let(tirx.max(segment.start, segment.run)), segment.stop)
        self._score(cache, segment, scores, query, queries)
        if has_path:
            with loop(*on_path) as step:
                for row in range(count + has_scales):
                    store(scores, row, step - base, value=load(scores, row, segment.on_path(step) - base))
        for row, own in enumerate(queries):
            if self.bias:
                head, furthest = let(tirx.truncdiv(own.column, self.head_size)), self.bias.shape[1] - 1
                with loop(segment.start, segment.stop) as step:
                    added = self.bias.read(bias, head, tirx.min(segment.length - 1 - step, furthest))
                    store(scores, row, step - base, value=load(scores, row, step - base) + added)
            greatest, total = self._exponentiate(scores, row, count, segment.start - base, segment.stop - base)
            store(partials, own.row, self.head_size, value=greatest)
            store(partials, own.row, self.head_size + 1, value=total)
        for start, width in sweep(self.head_size, MOST_SUMS // count // 32 * 32):
            sums = Sums(count, width, cache.lanes)
            self._mix_run(cache, segment, scores, sums, start)
            if has_path:
                with loop(*on_path) as step:
                    page, line = cache.locate(segment.on_path(step))
                    weights = [load(scores, row, step - base) for row in range(count)]
                    sums.add(weights, cache.values, (page, cache.head, line), start)
            for row, offset, mixed in sums:
                store(partials, queries[row].row, start + offset, value=mixed)

    def _merge(self, merged: Buffer, partials: Buffer, is_first: Expr) -> None:
        """Add a segment's partial results to those before it, each side weighted by how far its scores lie below."""
        size = self.head_size
        with when(is_first), loop(self._group) as row:
            for column, count in sweep(size + _TRAILER, 16):
                store(merged, row, column, value=load(partials, row, column, count=count))
        with when(tirx.Not(is_first)), loop(self._group) as row:
            greatest = let(tirx.Max(load(merged, row, size), load(partials, row, size)))
            old, new = (let(functions.exp(load(side, row, size) - greatest)) for side in (merged, partials))
            for column, count in itertools.chain(sweep(size, 16), [(size + 1, 1)]):
                earlier, later = (load(side, row, column, count=count) for side in (merged, partials))
                store(merged, row, column, value=fma(later, splat(new, count), earlier * splat(old, count)))
            store(merged, row, size, value=greatest)

    def _finish(self, merged: Buffer, sinks: Buffer, result: Buffer, token: Expr, head: Expr) -> None:
        with loop(self._group) as row:
            start = let(self.result.start + (head * self._group + row) * self.head_size)
            greatest, total = (load(merged, row, self.head_size + offset) for offset in range(2))
            if self.sinks:
                total += functions.exp(self.sinks.read(sinks, head * self._group + row) - greatest)
            inverse = let(splat(1, 1) / total)
            for column, count in sweep(self.head_size, 16):
                mean = load(merged, row, column, count=count) * splat(inverse, count)
                store(result, token, start + column, value=mean)

    def _score(self, cache: HeadPages, segment: _Segment, scores: Buffer, query: Buffer, queries: list[_Query]) -> None:
        """The scores of the `queries` for every entry of the pages that hold the segment."""
        last = let(tirx.truncdiv(segment.entry, PAGE))
        end = tirx.Select(segment.stop > segment.run, last, tirx.truncdiv(segment.stop - 1, PAGE))
        with loop(tirx.truncdiv(segment.start, PAGE), end + 1) as number:
            at = let(number * PAGE - segment.base)
            page, following = cache.page(number), cache.page(tirx.min(number + 1, last))
            sums = Sums(len(queries), PAGE, cache.lanes)
            with loop(self.head_size) as column:
                dsl.prefetch(dsl.address(cache.keys, following, cache.head, column, 0))
                factors = [load(query, own.token, self.query.start + own.column + column) for own in queries]
                sums.add(factors, cache.keys, (page, cache.head, column), 0)
            if cache.scales is not None:
                for part, line in itertools.product(range(2), range(0, PAGE, 16)):
                    dsl.prefetch(dsl.address(cache.scales, following, cache.head, part, line))
                store(scores, len(queries), at, value=load(cache.scales, page, cache.head, 1, 0, count=PAGE))
            for row, offset, total in sums:
                if cache.scales is not None:
                    total *= load(cache.scales, page, cache.head, 0, offset, count=dsl.lanes(total))
                score = total * like(self.scale / (self.softcap or 1), total)
                capped = functions.tanh(score) * like(self.softcap, score) if self.softcap else score
                store(scores, row, at + offset, value=capped)

    def _exponentiate(self, scores: Buffer, row: int, scales_row: int, first: Expr, length: Expr) -> tuple[Expr, Expr]:
        """Turn the scores from `first` to `length` into softmax's numerators. Returns the greatest, and their sum."""
        store(scores, row, length, value=splat(float("-inf"), PAGE))
        steps = let(tirx.truncdiv(length - first + 15, 16))
        greatest, total = Register(splat(float("-inf"), 16)), Register(splat(0, 16))
        with loop(steps) as step:
            greatest.value = tirx.Max(greatest.value, load(scores, row, first + step * 16, count=16))
        shift = dsl.fold(tirx.Max, greatest.value)
        with loop(steps) as step:
            weights = let(functions.exp(load(scores, row, first + step * 16, count=16) - splat(shift, 16)))
            total.value += weights
            if self.cache == "int8":
                weights *= load(scores, scales_row, first + step * 16, count=16)
            store(scores, row, first + step * 16, value=weights)
        return shift, dsl.fold(operator.add, total.value)

    def _mix_run(self, cache: HeadPages, segment: _Segment, scores: Buffer, sums: Sums, start: Expr) -> None:
        """Add the values of the segment's consecutive entries, a page at a time."""
        first, stop = segment.start, let(tirx.min(segment.stop, segment.run))
        last = let(tirx.truncdiv(segment.entry, PAGE))
        with loop(tirx.truncdiv(first, PAGE), dsl.ceil_div(stop, PAGE)) as number:
            page, following = cache.page(number), cache.page(tirx.min(number + 1, last))
            base = let(number * PAGE)
            with loop(tirx.max(first - base, 0), tirx.min(stop - base, PAGE)) as line:
                for column in range(0, sums.width, 64 if self.cache == "int8" else 32):
                    dsl.prefetch(dsl.address(cache.values, following, cache.head, line, start + column))
                weights = [load(scores, row, base - segment.base + line) for row in range(sums.rows)]
                sums.add(weights, cache.values, (page, cache.head, line), start)
