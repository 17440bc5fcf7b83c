"""Matrix products, for one token, a few, or a prompt.

Decoding is bound by memory, so each thread reads its share of the weights once, in order, prefetching ahead. Several
tokens share that read and the unpacking, which is what makes a small tree cost little more than one token.
"""

import itertools
import operator
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial

from tvm import tirx

from infopt.ir.weights.packing import BLOCK, LINE, PLANES, QUADS, TILE, round_up

from . import dsl
from .dots import Block, Key
from .dsl import Array, Buffer, Expr, Register, Row, cast, fma, let, load, loop, splat, store
from .formats import Floats, Packed
from .isa import Isa
from .sharing import shared_loop
from .threads import set_ahead

_PREFETCH_BYTES = 2048
_AHEAD_BYTES = 2**20
"""The most that an idle worker reads ahead. What its L2 cache cannot hold is still nearer in L3 than in memory."""
_CLAIMED_BYTES = 24_576
"""Of weights, by a thread at a time. That is about a microsecond's worth, so the threads still finish together."""
CHUNK_TOKENS = 64
"""Tokens that meet a tile before the next is read: few enough for their activations to stay in the L2 cache."""


def output_starts(weights: tuple[Floats | Packed, ...]) -> list[int]:
    """Where each weight's outputs start in the result's rows, and last the rows' width."""
    return [0, *itertools.accumulate(round_up(weight.shape[0], TILE) for weight in weights)]


@contextmanager
def _tiles(columns: int, tokens: Expr, threads: Expr, at_once: int = 1) -> Iterator[tuple[Expr, Expr, Expr]]:
    """For each chunk of tokens and each tile: the tile's first column, and the chunk's bounds."""
    tiles = columns // TILE
    with shared_loop(dsl.ceil_div(tokens, CHUNK_TOKENS) * tiles, threads, at_once) as task:
        first = let(tirx.truncdiv(task, tiles) * CHUNK_TOKENS)
        yield let(tirx.truncmod(task, tiles) * TILE), first, let(tirx.min(first + CHUNK_TOKENS, tokens))


def _choose(column: Expr, starts: list[int], addresses: list[Expr], array: Array) -> Buffer:
    """Of one address for each weight, the one for `column`. This lets one copy of the loops serve every weight."""
    chosen = addresses[0]
    for start, address in zip(starts[1:], addresses[1:], strict=False):
        chosen = tirx.Select(column >= start, address, chosen)
    return dsl.buffer_at(let(chosen), array.shape[1:], array.dtype)


def _tile_of(buffers: tuple[Buffer, ...], array: Array, column: Expr, starts: list[int]) -> Buffer:
    corner = [0] * (len(array.shape) - 1)
    tiles = (tirx.truncdiv(column - start, TILE) for start in starts)
    addresses = [dsl.address(buffer, tile, *corner) for buffer, tile in zip(buffers, tiles, strict=False)]
    return _choose(column, starts, addresses, array)


@dataclass(frozen=True)
class PackedMatmul:
    """`(threads, tokens, x, y, codes, scales, ...)`: rounded activations, `stride` apart, times integer weights."""

    weights: tuple[Packed, ...]
    stride: int

    def build(self, isa: Isa) -> tirx.PrimFunc:
        starts, form = output_starts(self.weights), self.weights[0]
        at_once = max(_CLAIMED_BYTES // (TILE * form.shape[1] * form.bits // 8), 1)

        def body(threads: Expr, tokens: Expr, x: Buffer, y: Buffer, *stored: Buffer) -> None:
            with _tiles(starts[-1], tokens, threads, at_once) as (column, first, stop):
                codes, scales = (_tile_of(stored[part::2], form.arrays[part], column, starts) for part in (0, 1))
                for tile, token, count in Tile(form, isa, codes, scales).groups(first, stop):
                    rows = [token + row for row in range(count)]
                    tile.multiply([Row(x, row) for row in rows], [Row(y, row, column) for row in rows])

        weights = [array for weight in self.weights for array in weight.arrays]
        return dsl.prim_func([None, None, Array((None, self.stride)), Array((None, starts[-1])), *weights], body)


@dataclass(frozen=True)
class ReadAhead:
    """`(threads, codes, ...)`: has each worker fetch the start of its share of a `PackedMatmul` whenever it is idle.

    Memory would otherwise stand still between matmuls, while one thread runs the row kernels.
    """

    weights: tuple[Packed, ...]

    def build(self, isa: Isa) -> tirx.PrimFunc:
        starts, form = output_starts(self.weights), self.weights[0]

        def body(threads: Expr, *codes: Buffer) -> None:
            size = let(tirx.min(tirx.truncdiv(starts[-1] * form.shape[1] * form.bits // 8, threads), _AHEAD_BYTES))
            with loop(1, threads) as worker:
                column = let(tirx.truncdiv(starts[-1] // TILE * worker, threads) * TILE)
                set_ahead(worker, dsl.address(_tile_of(codes, form.arrays[0], column, starts), 0, 0, 0), size)

        return dsl.prim_func([None, *(weight.arrays[0] for weight in self.weights)], body)


@dataclass(frozen=True)
class Tile:
    """The weights for 16 outputs."""

    form: Packed
    isa: Isa
    codes: Buffer
    scales: Buffer
    unpacked: Buffer | None = None
    """The codes again, a byte each."""

    @classmethod
    def of(cls, form: Packed, isa: Isa, stored: Sequence[Buffer], number: Expr) -> "Tile":
        codes, scales = (
            dsl.buffer_at(dsl.address(buffer, number, *[0] * (len(x.shape) - 1)), x.shape[1:], x.dtype)
            for buffer, x in zip(stored, form.arrays, strict=True)
        )
        return cls(form, isa, codes, scales)

    @property
    def _outputs(self) -> range:
        """The first output of each register."""
        return range(0, TILE, self.isa.lanes)

    @property
    def _blocks(self) -> int:
        return round_up(self.form.shape[1], BLOCK) // BLOCK

    def groups(self, first: Expr, stop: Expr) -> Iterator[tuple["Tile", Expr, int]]:
        """Cover tokens as `dsl.row_groups` does, each group with the form of this tile that it should multiply."""
        if len(PLANES[self.form.bits]) > 1:
            # Joining two bit planes costs as much as multiplying two tokens, so many tokens do it once.
            whole = let(tirx.truncdiv(stop - first, self.isa.rows))
            groups = let(tirx.Select(whole > 1, whole, dsl.index(0)))
            with dsl.when(groups > 0):
                unpacked = self._unpack()
                with loop(groups) as group:
                    yield unpacked, let(first + group * self.isa.rows), self.isa.rows
            first = let(first + groups * self.isa.rows)
        for token, count in dsl.row_groups(first, stop, self.isa.rows):
            yield self, token, count

    def _unpack(self) -> "Tile":
        unpacked = dsl.scratch(self._blocks, QUADS, LINE, element="uint8")
        with loop(self._blocks) as block:
            for output, quad in itertools.product(self._outputs, range(QUADS)):
                store(
                    unpacked, block, quad, 4 * output, value=self._quad(block, dsl.index(quad // 2), quad % 2, output)
                )
        return replace(self, unpacked=unpacked)

    def _quad(self, block: Expr, pair: Expr, half: int, output: int) -> Expr:
        if self.unpacked is None:
            return self.form.codes(self.codes, (block,), pair, half, output, self.isa.lanes)
        return load(self.unpacked, block, 2 * pair + half, 4 * output, count=4 * self.isa.lanes)

    def multiply(self, inputs: Sequence[Row], sums: Sequence[Row]) -> None:
        form, lanes = self.form, self.isa.lanes
        # The sums stay in memory. The registers are full, and LLVM's own spills would straddle cache lines.
        for total in sums:
            total.write(0, splat(0, TILE))
        with loop(self._blocks) as block:
            groups = [form.group(block, number) for number in range(form.encoding.groups_per_block)]
            ahead = _PREFETCH_BYTES if self.unpacked is None else self._blocks * form.bits * LINE  # The next tile.
            for line in range(form.bits):
                dsl.prefetch(dsl.address(self.codes, block, line, 0) + ahead)
            activations = Block(self.isa, form.encoding, block)
            for number, group in enumerate(groups):
                dsl.prefetch(dsl.address(self.scales, group, 0) + _PREFETCH_BYTES // 4)
                dots = activations.dots(partial(self._quad, block), inputs, number)
                scaling = {output: self._scaling(group, output) for output in self._outputs}
                for (row, output), dot in dots.items():
                    total = sums[row].read(output, lanes)
                    sums[row].write(output, activations.add(total, dot, inputs[row], *scaling[output], number))

    def _scaling(self, group: Expr, output: int) -> tuple[Expr, Expr | None]:
        """The `steps` and `bases` of `Block.add`."""
        lanes = self.isa.lanes
        steps = let(cast(load(self.scales, group, output, count=lanes), "float32"))
        if not self.form.encoding.has_offsets:
            return steps, None
        offsets = cast(load(self.scales, group, TILE + output, count=lanes), "float32")
        return steps, let(fma(steps, splat(-self.isa.zero_point(self.form.bits), lanes), offsets))


FLOAT_OUTPUTS, FLOAT_TOKENS = 2, 4
"""Eight sums are enough to keep two multipliers busy."""


@dataclass(frozen=True)
class FloatMatmul:
    """`(threads, tokens, x, y, weight, ...)`: float32 activations, `stride` apart, times float weights of one type."""

    weights: tuple[Floats, ...]
    stride: int

    def build(self, isa: Isa) -> tirx.PrimFunc:
        starts = output_starts(self.weights)

        def body(threads: Expr, tokens: Expr, x: Buffer, y: Buffer, *stored: Buffer) -> None:
            with _tiles(starts[-1], tokens, threads) as (tile, first, stop):
                for offset, outputs in dsl.sweep(TILE, FLOAT_OUTPUTS):
                    rows = [self._row(stored, tile + offset + output, starts) for output in range(outputs)]
                    for token, count in dsl.row_groups(first, stop, FLOAT_TOKENS):
                        inputs = [Row(x, token + row) for row in range(count)]
                        for (row, output), total in float_sums(self.weights[0], isa.lanes, rows, inputs).items():
                            store(y, token + row, tile + offset + output, value=total)

        weights = [weight.arrays[0] for weight in self.weights]
        return dsl.prim_func([None, None, Array((None, self.stride)), Array((None, starts[-1])), *weights], body)

    def _row(self, buffers: tuple[Buffer, ...], column: Expr, starts: list[int]) -> Buffer:
        """The weights of one output. Padding outputs repeat the last real one."""
        addresses = [
            dsl.address(buffer, tirx.min(column - start, weight.shape[0] - 1), 0)
            for buffer, start, weight in zip(buffers, starts, self.weights, strict=False)
        ]
        return _choose(column, starts, addresses, self.weights[0].arrays[0])


def float_sums(form: Floats, lanes: int, rows: Sequence[Buffer], inputs: Sequence[Row]) -> dict[Key, Expr]:
    """The product of each of the `inputs` with each of the `rows` of weights."""
    whole, keys = form.shape[1] // lanes, list(itertools.product(range(len(inputs)), range(len(rows))))
    sums = {key: Register(splat(0, lanes)) for key in keys}
    with loop(whole) as step:
        values = [let(x.read(step * lanes, lanes)) for x in inputs]
        for output, weights in enumerate(rows):
            if len(inputs) < FLOAT_TOKENS:
                dsl.prefetch(dsl.address(weights, step * lanes + 2 * len(rows) * form.shape[1]))
            weight = let(form.read(weights, step * lanes, count=lanes))
            for row, value in enumerate(values):
                sums[row, output].value = fma(weight, value, sums[row, output].value)
    totals = {key: dsl.fold(operator.add, total.value) for key, total in sums.items()}
    for column, (row, output) in itertools.product(range(whole * lanes, form.shape[1]), keys):
        totals[row, output] = fma(form.read(rows[output], column), inputs[row].read(column), totals[row, output])
    return totals
