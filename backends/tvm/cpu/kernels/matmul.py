"""Matrix products, for one token, a few, or a prompt.

Decoding is bound by memory, so each thread reads its share of the weights once, in order, prefetching ahead. Several
tokens share that read and the unpacking, which is what makes a small tree cost little more than one token.
"""

import itertools
import operator
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial

from tvm import tirx

from infopt.ir.weights.packing import BLOCK, LINE, PLANES, QUADS, TILE, round_up

from . import dsl
from .dots import Block, Key
from .dsl import Array, Buffer, Expr, Register, cast, fma, let, load, loop, splat, store
from .formats import Floats, Packed
from .isa import Isa
from .sharing import shared_loop

_PREFETCH_BYTES = 2048
CHUNK_TOKENS = 64
"""Tokens that meet a tile before the next is read: few enough for their activations to stay in the L2 cache."""


def output_starts(weights: tuple[Floats | Packed, ...]) -> list[int]:
    """Where each weight's outputs start in the result's rows, and last the rows' width."""
    return [0, *itertools.accumulate(round_up(weight.shape[0], TILE) for weight in weights)]


@contextmanager
def _tiles(columns: int, tokens: Expr, threads: Expr) -> Iterator[tuple[Expr, Expr, Expr]]:
    """For each chunk of tokens and each tile: the tile's first column, and the chunk's bounds."""
    tiles = columns // TILE
    with shared_loop(tirx.truncdiv(tokens + (CHUNK_TOKENS - 1), CHUNK_TOKENS) * tiles, threads) as task:
        first = let(tirx.truncdiv(task, tiles) * CHUNK_TOKENS)
        yield let(tirx.truncmod(task, tiles) * TILE), first, let(tirx.min(first + CHUNK_TOKENS, tokens))


def _choose(column: Expr, starts: list[int], addresses: list[Expr], array: Array) -> Buffer:
    """Of one address for each weight, the one for `column`. This lets one copy of the loops serve every weight."""
    chosen = addresses[0]
    for start, address in zip(starts[1:], addresses[1:], strict=False):
        chosen = tirx.Select(column >= start, address, chosen)
    return dsl.buffer_at(let(chosen), array.shape[1:], array.dtype)


@dataclass(frozen=True)
class PackedMatmul:
    """`(threads, tokens, x, y, codes, scales, ...)`: rounded activations, `stride` apart, times integer weights."""

    weights: tuple[Packed, ...]
    stride: int

    def build(self, isa: Isa) -> tirx.PrimFunc:
        starts, form = output_starts(self.weights), self.weights[0]

        def body(threads: Expr, tokens: Expr, x: Buffer, y: Buffer, *stored: Buffer) -> None:
            with _tiles(starts[-1], tokens, threads) as (column, first, stop):
                codes, scales = (self._tile(stored[part::2], form.arrays[part], column, starts) for part in (0, 1))
                tile = _Tile(form, isa, codes, scales, x)
                if len(PLANES[form.bits]) > 1:
                    # Joining two bit planes costs as much as multiplying two tokens, so many tokens do it once.
                    whole = let(tirx.truncdiv(stop - first, isa.rows))
                    groups = let(tirx.Select(whole > 1, whole, dsl.index(0)))
                    with dsl.when(groups > 0):
                        unpacked = tile.unpack()
                        with loop(groups) as group:
                            unpacked.multiply(let(first + group * isa.rows), isa.rows, y, column)
                    first = let(first + groups * isa.rows)
                for token, count in dsl.row_groups(first, stop, isa.rows):
                    tile.multiply(token, count, y, column)

        weights = [array for weight in self.weights for array in weight.arrays]
        return dsl.prim_func([None, None, Array((None, self.stride)), Array((None, starts[-1])), *weights], body)

    @staticmethod
    def _tile(buffers: tuple[Buffer, ...], array: Array, column: Expr, starts: list[int]) -> Buffer:
        corner = [0] * (len(array.shape) - 1)
        tiles = (tirx.truncdiv(column - start, TILE) for start in starts)
        addresses = [dsl.address(buffer, tile, *corner) for buffer, tile in zip(buffers, tiles, strict=False)]
        return _choose(column, starts, addresses, array)


@dataclass(frozen=True)
class _Tile:
    """The weights for 16 outputs, and the activations that they meet."""

    form: Packed
    isa: Isa
    codes: Buffer
    scales: Buffer
    x: Buffer
    unpacked: Buffer | None = None
    """The codes again, a byte each."""

    @property
    def _outputs(self) -> range:
        """The first output of each register."""
        return range(0, TILE, self.isa.lanes)

    @property
    def _blocks(self) -> int:
        return round_up(self.form.shape[1], BLOCK) // BLOCK

    def unpack(self) -> "_Tile":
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

    def multiply(self, token: Expr, count: int, y: Buffer, column: Expr) -> None:
        form, lanes = self.form, self.isa.lanes
        # The sums stay in `y`. The registers are full, and LLVM's own spills would straddle cache lines.
        for row in range(count):
            store(y, token + row, column, value=splat(0, TILE))
        with loop(self._blocks) as block:
            group = let(tirx.truncdiv(block, form.group_size // BLOCK))
            ahead = _PREFETCH_BYTES if self.unpacked is None else self._blocks * form.bits * LINE  # The next tile.
            for line in range(form.bits):
                dsl.prefetch(dsl.address(self.codes, block, line, 0) + ahead)
            dsl.prefetch(dsl.address(self.scales, group, 0) + _PREFETCH_BYTES // 4)
            inputs = Block(self.isa, form.bits, self.x, block)
            dots = inputs.dots(partial(self._quad, block), token, count)
            steps = {o: let(cast(load(self.scales, group, o, count=lanes), "float32")) for o in self._outputs}
            for (row, output), dot in dots.items():
                at = (y, token + row, column + output)
                store(*at, value=inputs.add(load(*at, count=lanes), dot, token + row, steps[output]))


_FLOAT_OUTPUTS, _FLOAT_TOKENS = 2, 4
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
                for offset, outputs in dsl.sweep(TILE, _FLOAT_OUTPUTS):
                    rows = [self._row(stored, tile + offset + output, starts) for output in range(outputs)]
                    for token, count in dsl.row_groups(first, stop, _FLOAT_TOKENS):
                        for (row, output), total in self._multiply(isa.lanes, rows, x, token, count).items():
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

    def _multiply(self, lanes: int, rows: list[Buffer], x: Buffer, token: Expr, count: int) -> dict[Key, Expr]:
        form = self.weights[0]
        whole, keys = form.shape[1] // lanes, list(itertools.product(range(count), range(len(rows))))
        sums = {key: Register(splat(0, lanes)) for key in keys}
        with loop(whole) as step:
            inputs = [let(load(x, token + row, step * lanes, count=lanes)) for row in range(count)]
            for output, weights in enumerate(rows):
                if count < _FLOAT_TOKENS:
                    dsl.prefetch(dsl.address(weights, step * lanes + 2 * len(rows) * form.shape[1]))
                weight = let(form.read(weights, step * lanes, count=lanes))
                for row in range(count):
                    sums[row, output].value = fma(weight, inputs[row], sums[row, output].value)
        totals = {key: dsl.fold(operator.add, total.value) for key, total in sums.items()}
        for column, (row, output) in itertools.product(range(whole * lanes, form.shape[1]), keys):
            weight = form.read(rows[output], column)
            totals[row, output] = fma(weight, load(x, token + row, column), totals[row, output])
        return totals
