"""Matrix products, for one token, a few, or a prompt.

Decoding is bound by memory, so each thread reads its share of the weights once, in order, prefetching ahead. Several
tokens share that read and the unpacking, which is what makes a small tree almost as cheap as one token.
"""

import itertools
import operator
from dataclasses import dataclass

from tvm import tirx

from infopt.ir.packing import BLOCK, LINE, QUADS, TILE, round_up

from . import dsl
from .dsl import Array, Buffer, Expr, Register, bitcast, cast, fma, let, load, loop, splat, store, when
from .formats import BLOCK_WORDS, SCALE, OFFSET, Floats, Packed
from .isa import Isa

_PREFETCH_BYTES = 2048
_CHUNK_TOKENS = 64
"""Tokens that meet a tile before the next is read: few enough for their activations to stay in the L2 cache."""


def output_starts(weights: tuple[Floats | Packed, ...]) -> list[int]:
    """Where each weight's outputs start in the result's rows, and last the rows' width."""
    return [0, *itertools.accumulate(round_up(weight.shape[0], TILE) for weight in weights)]


def _chunks(tokens: Expr) -> Expr:
    return tirx.truncdiv(tokens + (_CHUNK_TOKENS - 1), _CHUNK_TOKENS)


def _chunk_bounds(chunk: Expr, tokens: Expr) -> tuple[Expr, Expr]:
    return chunk * _CHUNK_TOKENS, tirx.min((chunk + 1) * _CHUNK_TOKENS, tokens)


def _choose(column: Expr, starts: list[int], options: list[Expr]) -> Expr:
    """The option of the weight that `column` of the result belongs to."""
    chosen = options[0]
    for start, option in zip(starts[1:], options[1:], strict=False):
        chosen = tirx.Select(column >= start, option, chosen)
    return let(chosen)


@dataclass(frozen=True)
class PackedMatmul:
    """`(tokens, x, y, codes, scales, ...)`: rounded activations, `stride` apart, times integer weights of one format."""

    weights: tuple[Packed, ...]
    stride: int

    def build(self, isa: Isa) -> tirx.PrimFunc:
        starts, form = output_starts(self.weights), self.weights[0]

        def body(tokens: Expr, x: Buffer, y: Buffer, *stored: Buffer) -> None:
            with loop(_chunks(tokens)) as chunk:
                with dsl.parallel(starts[-1] // TILE) as tile:
                    column = let(tile * TILE)
                    codes, scales = (
                        self._tile(stored[part::2], array, column, starts) for part, array in enumerate(form.arrays)
                    )
                    for token, count in dsl.row_groups(*_chunk_bounds(chunk, tokens), isa.rows):
                        sums = self._multiply(isa, codes, scales, x, token, count)
                        for (row, output), total in sums.items():
                            store(y, token + row, column + output, value=total.value)

        weights = [array for weight in self.weights for array in weight.arrays]
        return dsl.prim_func([None, Array((None, self.stride)), Array((None, starts[-1])), *weights], body)

    @staticmethod
    def _tile(buffers: tuple[Buffer, ...], array: Array, column: Expr, starts: list[int]) -> Buffer:
        """The tile for `column`. Choosing an address lets one copy of the loops serve every weight."""
        inner = [0] * (len(array.shape) - 1)
        options = [
            dsl.address(buffer, tirx.truncdiv(column - start, TILE), *inner)
            for buffer, start in zip(buffers, starts, strict=False)
        ]
        return dsl.buffer_at(_choose(column, starts, options), array.shape[1:], array.dtype)

    def _multiply(
        self, isa: Isa, codes: Buffer, scales: Buffer, x: Buffer, token: Expr, count: int
    ) -> dict[tuple[int, int], Register]:
        """One tile times `count` tokens, by token and first output of each register."""
        form, lanes = self.weights[0], isa.lanes
        sums = {key: Register(splat(0, lanes)) for key in itertools.product(range(count), range(0, TILE, lanes))}
        with loop(round_up(form.shape[1], BLOCK) // BLOCK) as block:
            group = let(tirx.truncdiv(block, form.group_size // BLOCK))
            for line in range(form.bits):
                dsl.prefetch(dsl.address(codes, block, line, 0) + _PREFETCH_BYTES)
            dsl.prefetch(dsl.address(scales, group, 0) + _PREFETCH_BYTES // 4)
            dots = self._block_dots(isa, codes, x, block, token, count)
            steps = {o: let(cast(load(scales, group, o, count=lanes), "float32")) for o in range(0, TILE, lanes)}
            for (row, output), dot in dots.items():
                # sum((code - zero_point) * x) * x_scale = dot * x_scale + offset
                x_scale, offset = (splat(load(x, token + row, block * BLOCK_WORDS + w), lanes) for w in (SCALE, OFFSET))
                whole = cast(dot, "float32")
                scaled = fma(whole, x_scale, offset) if isa.zero_point(form.bits) else whole * x_scale
                sums[row, output].value = fma(scaled, steps[output], sums[row, output].value)
        return sums

    def _block_dots(
        self, isa: Isa, codes: Buffer, x: Buffer, block: Expr, token: Expr, count: int
    ) -> dict[tuple[int, int], Expr]:
        """The int32 sums of code times activation over one block."""
        form, outputs = self.weights[0], range(0, TILE, isa.lanes)
        running: dict[tuple[int, int], Register] = {}

        def add_quads(pair: Expr) -> None:
            halves = [[form.codes(codes, (block,), pair, half, o, isa.lanes) for half in (0, 1)] for o in outputs]
            operands = [[isa.operand(quad, form.bits) for quad in quads] for quads in halves]
            for row in range(count):
                words = (load(x, token + row, block * BLOCK_WORDS + 2 * pair + half) for half in (0, 1))
                inputs = [let(bitcast(splat(bitcast(word, "int32"), isa.lanes), "int8")) for word in words]
                for output, quads in zip(outputs, operands, strict=True):
                    terms = list(zip(quads, inputs, strict=True))
                    if total := running.get((row, output)):
                        total.value = isa.multiply_add(total.value, terms, form.bits)
                    else:
                        running[row, output] = Register(isa.multiply_add(None, terms, form.bits))

        # Given straight-line code for many tokens, LLVM finishes one token at a time and spills the unpacked weights.
        straight = QUADS // 2 if count <= 2 else 1
        for pair in range(straight):
            add_quads(dsl.index(pair))
        with loop(straight, QUADS // 2) as pair:
            add_quads(pair)
        return {key: isa.widen(total.value) for key, total in running.items()}


_FLOAT_OUTPUTS, _FLOAT_TOKENS = 4, 3
"""Twelve sums, three inputs and a weight fill sixteen registers."""


@dataclass(frozen=True)
class FloatMatmul:
    """`(tokens, x, y, weight, ...)`: float32 activations, `stride` apart, times float weights of one type."""

    weights: tuple[Floats, ...]
    stride: int

    def build(self, isa: Isa) -> tirx.PrimFunc:
        starts = output_starts(self.weights)

        def body(tokens: Expr, x: Buffer, y: Buffer, *stored: Buffer) -> None:
            with loop(_chunks(tokens)) as chunk:
                with dsl.parallel(starts[-1] // _FLOAT_OUTPUTS) as tile:
                    column = let(tile * _FLOAT_OUTPUTS)
                    rows = [self._row(stored, column + output, starts) for output in range(_FLOAT_OUTPUTS)]
                    for token, count in dsl.row_groups(*_chunk_bounds(chunk, tokens), _FLOAT_TOKENS):
                        for (row, output), total in self._multiply(isa, rows, x, token, count).items():
                            store(y, token + row, column + output, value=total)

        weights = [weight.arrays[0] for weight in self.weights]
        return dsl.prim_func([None, Array((None, self.stride)), Array((None, starts[-1])), *weights], body)

    def _row(self, buffers: tuple[Buffer, ...], column: Expr, starts: list[int]) -> Buffer:
        """The weights of one output. Padding outputs repeat the last real one."""
        options = [
            dsl.address(buffer, tirx.min(column - start, weight.shape[0] - 1), 0)
            for buffer, start, weight in zip(buffers, starts, self.weights, strict=False)
        ]
        return dsl.buffer_at(_choose(column, starts, options), self.weights[0].shape[1:], self.weights[0].element)

    def _multiply(
        self, isa: Isa, rows: list[Buffer], x: Buffer, token: Expr, count: int
    ) -> dict[tuple[int, int], Expr]:
        form = self.weights[0]
        whole, keys = form.shape[1] // isa.lanes, list(itertools.product(range(count), range(len(rows))))
        sums = {key: Register(splat(0, isa.lanes)) for key in keys}
        with loop(whole) as step:
            inputs = [let(load(x, token + row, step * isa.lanes, count=isa.lanes)) for row in range(count)]
            for output, weights in enumerate(rows):
                if count == 1:
                    dsl.prefetch(dsl.address(weights, step * isa.lanes + len(rows) * form.shape[1]))
                weight = let(form.read(weights, step * isa.lanes, count=isa.lanes))
                for row in range(count):
                    sums[row, output].value = fma(weight, inputs[row], sums[row, output].value)
        totals = {key: dsl.fold(operator.add, total.value) for key, total in sums.items()}
        for column, (row, output) in itertools.product(range(whole * isa.lanes, form.shape[1]), keys):
            totals[row, output] = fma(
                form.read(rows[output], column), load(x, token + row, column), totals[row, output]
            )
        return totals
