"""Recurrent layers, for prompts, decoding, draft trees and several sequences at once.

A state is cut into tiles that do not depend on each other. A thread takes a tile through all of its sequence's updates,
which `updates.py` has listed, so the tile is read from memory once. There is one update for every token, whatever step
it comes in, and so a prompt gives the same bits as decoding does.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from tvm import tirx

from ...updates import COPIES, Spans, Updates
from . import dsl, functions
from .dsl import Array, Buffer, Columns, Expr, Register, fma, index, let, load, loop, splat, store, sweep, when
from .formats import Floats
from .isa import Isa
from .sharing import small_or_shared

_SERIAL_FLOATS = 2**16
"""Updating fewer takes less time than waking the threads."""


class Cell(Protocol):
    @property
    def tile_shape(self) -> tuple[int, int]:
        """Rows of state, and columns, which are also the result's columns that a tile gives."""

    @property
    def weights(self) -> tuple[Array, ...]: ...

    def update(self, tile: Expr, old: Buffer, new: Buffer, result: Buffer, *inputs: Buffer) -> None:
        """`old` and `new` may be the same. `inputs` has the token's operands, and then the weights."""


@dataclass(frozen=True)
class Recurrent:
    """`(threads, tokens, spans, state_offset, log_offset, span_table, update_table, result, *operands, *weights)`."""

    cell: Cell
    width: int
    result_stride: int
    operands: tuple[tuple[Columns, int], ...]
    """Each with its width."""

    def build(self, isa: Isa) -> tirx.PrimFunc:
        tables = [Array((None, len(columns)), "int64") for columns in (Spans, Updates)]
        rows = [Array((None, stride)) for stride in (self.result_stride, *(x.stride for x, _ in self.operands))]
        return dsl.prim_func([*[None] * 5, *tables, *rows, *self.cell.weights], self._body)

    def _body(self, threads: Expr, tokens: Expr, spans: Expr, state_at: Expr, log_at: Expr, *buffers: Buffer) -> None:
        span_table, updates, result, *rest = buffers
        operands, weights = rest[: len(self.operands)], rest[len(self.operands) :]
        shape, offsets = self.cell.tile_shape, [*itertools.accumulate((n for _, n in self.operands), initial=0)]
        tiles, size = self.width // shape[1], math.prod(shape)

        def field(update: Expr, column: Updates) -> Expr:
            return let(load(updates, update, int(column)))

        def places(update: Expr) -> list[tuple[Expr, Expr, int]]:
            """For each operand, its address in the step, its address in the log, and its width."""
            token, log = field(update, Updates.TOKEN), field(update, Updates.LOG)
            return [
                (dsl.address(x, tirx.max(token, 0), columns.start), log + 4 * (log_at + offset), width)
                for x, (columns, width), offset in zip(operands, self.operands, offsets, strict=False)
            ]

        with loop(load(span_table, spans - 1, int(Spans.STOP))) as update:
            with when(tirx.all(field(update, Updates.TOKEN) >= 0, field(update, Updates.LOG) > 0)):
                for in_step, in_log, width in places(update):
                    source, target = (dsl.buffer_at(at, [width], "float32") for at in (in_step, in_log))
                    for column, count in sweep(width, 16):
                        store(target, column, value=load(source, column, count=count))

        for task in small_or_shared(spans * tiles, threads, is_small=tokens * tiles * size <= _SERIAL_FLOATS):
            span, tile = let(tirx.truncdiv(task, tiles)), let(tirx.truncmod(task, tiles))
            state, first, stop = (let(load(span_table, span, int(column))) for column in Spans)
            copies, unwanted = dsl.scratch(COPIES, size), dsl.scratch(shape[1])
            own = let(state + 4 * (state_at + tile * size))
            with loop(first, stop) as update:
                token = field(update, Updates.TOKEN)
                old, new = (
                    _either(copy < 0, own, dsl.address(copies, tirx.max(copy, 0), 0), shape)
                    for copy in (field(update, Updates.OLD), field(update, Updates.NEW))
                )
                wanted = dsl.address(result, tirx.max(token, 0), tile * shape[1])
                output = _either(token < 0, dsl.address(unwanted, 0), wanted, shape[1:])
                inputs = [_either(token < 0, in_log, in_step, [width]) for in_step, in_log, width in places(update)]
                self.cell.update(tile, old, new, output, *inputs, *weights)


def _either(condition: Expr, address: Expr, otherwise: Expr, shape: Sequence[int]) -> Buffer:
    return dsl.buffer_at(let(tirx.Select(condition, address, otherwise)), shape, "float32")


@dataclass(frozen=True)
class Convolution:
    """The state is the latest inputs, the oldest first."""

    taps: Floats

    @property
    def tile_shape(self) -> tuple[int, int]:
        return self.taps.shape[0] - 1, math.gcd(self.taps.shape[1], 256)

    @property
    def weights(self) -> tuple[Array, ...]:
        return self.taps.arrays

    def update(self, tile: Expr, old: Buffer, new: Buffer, result: Buffer, *inputs: Buffer) -> None:
        (x, taps), (ages, width) = inputs, self.tile_shape
        for column, count in sweep(width, 16):
            window = [let(load(old, age, column, count=count)) for age in range(ages)]
            window.append(let(load(x, tile * width + column, count=count)))
            total = splat(0, count)
            for age, values in enumerate(window):
                total = fma(self.taps.read(taps, age, tile * width + column, count=count), values, total)
            store(result, column, value=total)
            for age, values in enumerate(window[1:]):
                store(new, age, column, value=values)


@dataclass(frozen=True)
class LinearAttention:
    """A tile is some value columns of one head, for all of its keys. It stays in the L1 cache between its passes."""

    key_size: int
    value_size: int
    group: int
    """The heads that share a key."""
    decays: int
    """For each head."""
    weights = ()

    @property
    def tile_shape(self) -> tuple[int, int]:
        return self.key_size, math.gcd(self.value_size, 32)

    def update(self, tile: Expr, old: Buffer, new: Buffer, result: Buffer, *inputs: Buffer) -> None:
        (query, key, value, decay, *beta), width = inputs, self.tile_shape[1]
        head = let(tirx.truncdiv(tile * width, self.value_size))
        first = let(tirx.truncdiv(head, self.group) * self.key_size)
        factors = dsl.scratch(self.decays)
        for column, count in sweep(self.decays, 16):
            store(factors, column, value=functions.exp(load(decay, head * self.decays + column, count=count)))
        shared = let(load(factors, 0))

        def factor(row: Expr) -> Expr:
            return shared if self.decays == 1 else load(factors, row)

        written = let(load(value, tile * width, count=width))
        if beta:
            # Two sums, since one would wait for its own last addition.
            sums = [Register(splat(0, width)) for _ in range(2)]
            for start, count in sweep(self.key_size, len(sums)):
                for row, total in zip((start + index(n) for n in range(count)), sums, strict=False):
                    share = load(key, first + row) if self.decays == 1 else load(key, first + row) * factor(row)
                    total.value = fma(load(old, row, 0, count=width), splat(share, width), total.value)
            recalled = (sums[0].value + sums[1].value) * splat(shared if self.decays == 1 else 1.0, width)
            written = let((written - recalled) * splat(load(beta[0], head), width))
        total = Register(splat(0, width))
        with loop(self.key_size) as row:
            for line in range(0, 4 * width, 64):  # The next tile.
                dsl.prefetch(dsl.address(old, row, 0) + 4 * self.key_size * width + line)
            kept = load(old, row, 0, count=width) * splat(factor(row), width)
            state = let(fma(splat(load(key, first + row), width), written, kept))
            store(new, row, 0, value=state)
            total.value = fma(splat(load(query, first + row), width), state, total.value)
        store(result, 0, value=total.value)
