"""Everything between two matrix products, fused into one kernel that takes a token through all of it.

An op here reads and writes one token's rows. Rows that nothing later needs stay on the stack.
"""

import itertools
import operator
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

from tvm import tirx

from infopt.ir.ops import Piece
from infopt.ir.weights.packing import BLOCK, QUADS, TILE, round_up

from . import dsl, functions
from .dsl import Array, Buffer, Expr, Register, Row, bitcast, cast, fma, let, like, load, loop, splat, store, sweep
from .formats import SCALE, SUMS, Floats, Packed, Rounded
from .isa import Isa
from .sharing import small_or_shared

_LANES = 16
_SERIAL_TOKENS = 4
"""Up to this many tokens take less time than waking the threads."""


class RowOp(Protocol):
    def emit(self, result: Row, *operands: Any) -> None:
        """Values come as rows, and weights as buffers."""


@dataclass(frozen=True)
class Operand:
    """A kernel's buffer by number: whole if `start` is None, and otherwise the token's row from that column."""

    buffer: int
    start: int | None


@dataclass(frozen=True)
class RowKernel:
    """`(threads, tokens, arguments...)`: runs `ops` in order on each token. Locals are numbered after arguments."""

    arguments: tuple[Array, ...]
    local_widths: tuple[int, ...]
    ops: tuple[tuple[RowOp, tuple[Operand, ...]], ...]
    is_heavy: bool = False
    """Whether even two tokens are worth sharing out."""

    def build(self, isa: Isa) -> tirx.PrimFunc:
        def body(threads: Expr, tokens: Expr, *arguments: Buffer) -> None:
            for token in small_or_shared(tokens, threads, is_small=tokens <= (1 if self.is_heavy else _SERIAL_TOKENS)):
                self._run(token, arguments)

        return dsl.prim_func([None, None, *self.arguments], body)

    def _run(self, token: Expr, arguments: tuple[Buffer, ...]) -> None:
        places = [(buffer, token) for buffer in arguments] + [(dsl.scratch(1, n), 0) for n in self.local_widths]
        for op, operands in self.ops:
            op.emit(*(places[o.buffer][0] if o.start is None else Row(*places[o.buffer], o.start) for o in operands))


@dataclass(frozen=True)
class Lookup:
    table: Floats | Packed
    offset: int
    default_row: int | None

    def emit(self, result: Row, *operands: Any) -> None:
        index, *stored = operands
        table, row = self.table, let(dsl.index(index.read(0)) + self.offset)
        if self.default_row is not None:
            row = let(tirx.Select(row < table.shape[0], row, dsl.index(self.default_row)))
        if isinstance(table, Floats):
            for column, count in sweep(table.shape[1], _LANES):
                result.write(column, table.read(stored[0], row, column, count=count))
            return
        tile, output = let(tirx.truncdiv(row, TILE)), let(tirx.truncmod(row, TILE))
        with loop(round_up(table.shape[1], BLOCK) // BLOCK) as block:
            quads = [table.codes(stored[0], (tile, block), dsl.index(q // 2), q % 2, output, 1) for q in range(QUADS)]
            levels = cast(tirx.Shuffle(quads, list(range(BLOCK))), "float32") - splat(2 ** (table.bits - 1), BLOCK)
            size = min(table.group_size, BLOCK)
            for start in range(0, BLOCK, size):
                group = table.group(block, start // size)
                step = let(cast(load(stored[1], tile, group, output), "float32"))
                values = dsl.part(levels, start, size) * splat(step, size)
                if table.encoding.has_offsets:
                    values += splat(let(cast(load(stored[1], tile, group, TILE + output), "float32")), size)
                result.write(block * BLOCK + start, values)


@dataclass(frozen=True)
class Gather:
    """Copies the row that `wanted` names, from column `start` of a whole buffer."""

    width: int
    start: int

    def emit(self, result: Row, *operands: Any) -> None:
        wanted, source = operands
        for column, count in sweep(self.width, _LANES):
            result.write(column, load(source, wanted.read(0), self.start + column, count=count))


@dataclass(frozen=True)
class Pointwise:
    """`function` is one of `functions.POINTWISE`."""

    width: int
    function: str
    attributes: tuple[tuple[str, float | None], ...] = ()

    def emit(self, result: Row, *operands: Any) -> None:
        apply = partial(functions.POINTWISE[self.function], **dict(self.attributes))
        for column, count in sweep(self.width, _LANES):
            result.write(column, apply(*(let(row.read(column, count)) for row in operands)))


@dataclass(frozen=True)
class Rearrange:
    runs: int
    pieces: tuple[Piece, ...]

    def emit(self, result: Row, *operands: Any) -> None:
        *offsets, size = itertools.accumulate((piece.length for piece in self.pieces), initial=0)
        with loop(self.runs) as run:
            for offset, (operand, start, length, step, stride) in zip(offsets, self.pieces, strict=True):
                for column, count in sweep(length, _LANES if step in (0, 1) else 1):
                    x, source = operands[operand], start + run * stride + column * step
                    values = x.read(source, count) if step == 1 else splat(x.read(source), count)
                    result.write(run * size + offset + column, values)


@dataclass(frozen=True)
class SumRuns:
    runs: int
    size: int

    def emit(self, result: Row, *operands: Any) -> None:
        with loop(self.runs) as run:
            result.write(run, _total(operands[0], let(run * self.size), self.size, lambda values: values))


def _total(x: Row, start: Expr, size: int, term: Callable[[Expr], Expr]) -> Expr:
    return sum_of(size, lambda column, count: term(let(x.read(start + column, count))))


def sum_of(size: int, terms: Callable[[Expr, int], Expr]) -> Expr:
    """`terms` gives so many of them from a column on, which is a block at a time."""
    sums = dsl.scratch(2 * _LANES)
    store(sums, 0, value=splat(0, 2 * _LANES))
    for column, count in sweep(size, 2 * _LANES):
        store(sums, 0, value=load(sums, 0, count=count) + terms(column, count))
    return dsl.fold(operator.add, load(sums, 0, count=2 * _LANES))


@dataclass(frozen=True)
class BlockLinear:
    weight: Floats

    def emit(self, result: Row, *operands: Any) -> None:
        (x, stored), (blocks, inputs, outputs) = operands, self.weight.shape
        with loop(blocks) as block:
            for column, count in sweep(outputs, 4 * _LANES):
                total = Register(splat(0, count))
                with loop(inputs) as row:
                    weights = self.weight.read(stored, block, row, column, count=count)
                    total.value = fma(splat(x.read(block * inputs + row), count), weights, total.value)
                result.write(block * outputs + column, total.value)


@dataclass(frozen=True)
class WithVector:
    """Adds a bias, or multiplies by a gain."""

    vector: Floats
    combine: Callable[[Expr, Expr], Expr]

    def emit(self, result: Row, *operands: Any) -> None:
        x, stored = operands
        for column, count in sweep(self.vector.shape[0], _LANES):
            result.write(column, self.combine(x.read(column, count), self.vector.read(stored, column, count=count)))


@dataclass(frozen=True)
class Sparsify:
    thresholds: Floats

    def emit(self, result: Row, *operands: Any) -> None:
        x, generated, stored = operands
        is_on = let(generated.read(0))  # 1, or 0 in a prompt.
        for column, count in sweep(self.thresholds.shape[0], _LANES):
            values, least = let(x.read(column, count)), self.thresholds.read(stored, column, count=count)
            is_small = functions.absolute(values) < least * splat(is_on, count)
            result.write(column, tirx.Select(is_small, splat(0, count), values))


@dataclass(frozen=True)
class Hadamard:
    """By butterflies: at each stride, a lane's partner plus or minus itself."""

    width: int
    size: int

    def emit(self, result: Row, *operands: Any) -> None:
        (x,) = operands
        for column, count in sweep(self.width, self.size):
            values = let(x.read(column, count) * splat(self.size**-0.5, count))
            for stride in (2**level for level in range(self.size.bit_length() - 1)):
                partners = tirx.Shuffle([values], [lane ^ stride for lane in range(count)])
                both_signs = [splat(1.0, count), splat(-1.0, count)]
                signs = tirx.Shuffle(both_signs, [count if lane & stride else 0 for lane in range(count)])
                values = let(fma(values, signs, partners))
            result.write(column, values)


@dataclass(frozen=True)
class Norm:
    width: int
    size: int
    centred: bool
    eps: float
    weight: Floats | None
    bias: Floats | None

    def emit(self, result: Row, *operands: Any) -> None:
        x, *vectors = operands
        with loop(self.width // self.size) as run:
            start = let(run * self.size)
            mean = self._mean(x, start, lambda values: values) if self.centred else None

            def centre(values: Expr) -> Expr:
                return values if mean is None else let(values - splat(mean, dsl.lanes(values)))

            variance = self._mean(x, start, lambda values: (centred := centre(values)) * centred)
            inverse = let(like(1, variance) / tirx.sqrt(variance + like(self.eps, variance)))
            for column, count in sweep(self.size, _LANES):
                y = centre(x.read(start + column, count)) * splat(inverse, count)
                if self.weight:
                    y *= self.weight.read(vectors[0], column, count=count)
                if self.bias:
                    y += self.bias.read(vectors[-1], column, count=count)
                result.write(start + column, y)

    def _mean(self, x: Row, start: Expr, term: Any) -> Expr:
        total = _total(x, start, self.size, term)
        return let(total / like(self.size, total))


@dataclass(frozen=True)
class Waves:
    """The cosines, then the sines, of a position's rotary angles. Every layer that shares them reads this one row."""

    frequencies: Floats
    amplitude: float

    def emit(self, result: Row, *operands: Any) -> None:
        position, frequencies = operands
        pairs = self.frequencies.shape[0]
        with loop(pairs) as pair:
            angle = let(cast(position.read(0), "float32") * self.frequencies.read(frequencies, pair))
            result.write(pair, tirx.cos(angle) * like(self.amplitude, angle))
            result.write(pairs + pair, tirx.sin(angle) * like(self.amplitude, angle))


@dataclass(frozen=True)
class Rotary:
    width: int
    head_size: int
    pairs: int

    def emit(self, result: Row, *operands: Any) -> None:
        x, waves = operands
        with loop(self.width // self.head_size) as head:
            start = let(head * self.head_size)
            for pair, count in sweep(self.pairs, _LANES):
                low, high = (let(x.read(start + half + pair, count)) for half in (0, self.pairs))
                cos, sin = (let(waves.read(half + pair, count)) for half in (0, self.pairs))
                result.write(start + pair, low * cos - high * sin)
                result.write(start + self.pairs + pair, fma(high, cos, low * sin))
            for column, count in sweep(self.head_size - 2 * self.pairs, _LANES):
                result.write(start + 2 * self.pairs + column, x.read(start + 2 * self.pairs + column, count))


@dataclass(frozen=True)
class Round:
    """Rounds activations to int8, each block by its own largest magnitude."""

    width: int
    form: Rounded

    def emit(self, result: Row, *operands: Any) -> None:
        (x,), size = operands, BLOCK // self.form.groups
        for column, count in sweep(self.width, BLOCK):
            values = let(x.read(column, BLOCK) if count == BLOCK else self._padded(x, column, count))
            # Compared as integers, magnitudes keep their order and NaN is the greatest, so it is not lost.
            sizes = self._lane_bounds(values) if self.form.is_bounded else functions.absolute(values)
            largest = let(bitcast(dsl.fold(tirx.Max, bitcast(sizes, "int32")), "float32"))
            scale = let(largest * like(1 / 127, largest))
            inverse = tirx.Select(largest > like(1e-30, largest), like(127, largest) / largest, like(0, largest))
            biased = let(functions.round_to_int32(values * splat(inverse, BLOCK)))
            levels = let(biased - functions.round_to_int32(splat(0, BLOCK)))
            words = let(tirx.truncdiv(column, BLOCK) * self.form.block_words)
            result.write(words, bitcast(cast(levels, "int8"), "float32"))
            result.write(words + SCALE, scale)
            for group in range(self.form.groups):
                total = cast(dsl.fold(operator.add, dsl.part(levels, group * size, size)), "float32")
                result.write(words + SUMS + group, total * scale * like(self.form.factor, scale))

    @staticmethod
    def _lane_bounds(values: Expr) -> Expr:
        """For each four that share a lane, the greater of their two signs' sums, with room for four roundings."""

        def by_lane(x: Expr) -> Expr:
            firsts = [run + lane for run in range(0, BLOCK, 8) for lane in (0, 2)]
            a, b, c, d = (tirx.Shuffle([x], [first + offset for first in firsts]) for offset in (0, 1, 4, 5))
            return (a + c) + (b + d)

        doubled = let(by_lane(let(functions.absolute(values))) + functions.absolute(by_lane(values)))
        return doubled * like(127 / 126 / 2, doubled)

    @staticmethod
    def _padded(x: Row, column: Expr, count: int) -> Expr:
        block = dsl.scratch(BLOCK)
        store(block, 0, value=splat(0, BLOCK))
        store(block, 0, value=x.read(column, count))
        return load(block, 0, count=BLOCK)
