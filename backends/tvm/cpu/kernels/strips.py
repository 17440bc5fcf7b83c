"""The inner loops for input-major weights, float and integer.

`add_active` reads only the rows that one token needs, several at a time and each from end to end. `add_all` reads
every row for several tokens. Both add the same terms in the same order, but for zeros.
"""

import itertools
from dataclasses import dataclass
from functools import partial

from tvm import tirx

from infopt.ir.weights.packing import BLOCK, LINE, QUADS, STRIP, TILE

from . import dsl
from .dots import Block
from .dsl import Buffer, Expr, Register, Row, bitcast, cast, fma, index, let, load, loop, splat, store
from .formats import FloatSheet, PackedSheet
from .isa import Isa

_ROWS = 4
"""Rows that are read side by side, while as many again are prefetched."""
_FLOAT_TOKENS = 4

Bounds = tuple[Expr, Expr]


@dataclass(frozen=True)
class Patch:
    """The part of a product that one thread has in hand."""

    blocks: Bounds
    most_blocks: int
    strips: Bounds
    tokens: Bounds
    sums: Buffer
    """`[strips, tokens, 64]`."""

    def at(self, strip: Expr, token: Expr, output: Expr | int) -> tuple[Expr, ...]:
        return self.sums, strip - self.strips[0], token - self.tokens[0], output

    def upcoming(self, block: Expr, strip: Expr, quad: Expr) -> list[tuple[Expr, Expr]]:
        """Rows and strips of the next block to prefetch: by rows, as memory likes, though it is used by strips."""
        turn, strips = let((strip - self.strips[0]) * QUADS + quad), self.strips[1] - self.strips[0]
        first, strip = let((block + 1) * BLOCK + 4 * tirx.truncdiv(turn, strips)), let(tirx.truncmod(turn, strips))
        return [(first + row, self.strips[0] + strip) for row in range(4)]


class _Active:
    """A list of one token's nonzero inputs, in bundles of `_ROWS`."""

    def __init__(self, patch: Patch, element: str) -> None:
        room = patch.most_blocks * BLOCK + 2 * _ROWS
        self.values, self._inputs = dsl.scratch(room, element=element), dsl.scratch(room, element="int64")
        self._element, self._length = element, Register(index(0))

    def offer(self, number: Expr, value: Expr) -> None:
        """With no branch, since half of them would be mispredicted."""
        value, length = let(value), let(self._length.value)
        store(self.values, length, value=value)
        store(self._inputs, length, value=number)
        self._length.value = length + index(tirx.Not(value == dsl.like(0, value)))

    def pad(self) -> Expr:
        """Fill the last bundle, and the one after for prefetching, with zeros on a row that is read anyway.

        Returns the number of bundles.
        """
        length = let(self._length.value)
        store(self.values, length, value=splat(0, _ROWS, self._element))
        store(self._inputs, length, value=splat(load(self._inputs, tirx.max(length - 1, 0)), 2 * _ROWS))
        bundles = let(dsl.ceil_div(length, _ROWS))
        self._length.value = _ROWS * bundles
        return bundles

    def inputs(self, bundle: Expr) -> list[Expr]:
        return [let(load(self._inputs, _ROWS * bundle + row)) for row in range(_ROWS)]


@dataclass(frozen=True)
class FloatStrips:
    form: FloatSheet
    isa: Isa
    x: Buffer
    sheet: Buffer

    def add_active(self, patch: Patch, token: Expr) -> None:
        active, lanes = _Active(patch, "float32"), self.isa.lanes
        with loop(patch.blocks[0] * BLOCK, tirx.min(patch.blocks[1] * BLOCK, self.form.shape[1])) as number:
            active.offer(number, load(self.x, token, number))
        with loop(active.pad()) as bundle:
            rows, upcoming = active.inputs(bundle), active.inputs(bundle + 1)
            values = [let(splat(load(active.values, _ROWS * bundle + row), lanes)) for row in range(_ROWS)]
            with loop(*patch.strips) as strip:
                for row in upcoming:
                    self._prefetch(row, strip)
                for output in range(0, STRIP, lanes):
                    total = load(*patch.at(strip, token, output), count=lanes)
                    for row, value in zip(rows, values, strict=True):
                        total = fma(self.form.read(self.sheet, row, strip * STRIP + output, count=lanes), value, total)
                    store(*patch.at(strip, token, output), value=total)

    def add_all(self, patch: Patch) -> None:
        lanes, widened = self.isa.lanes, dsl.scratch(BLOCK, STRIP)
        with loop(*patch.blocks) as block, loop(*patch.strips) as strip:
            first, inputs = let(block * BLOCK), let(tirx.min(self.form.shape[1] - block * BLOCK, BLOCK))
            with loop(QUADS) as quad:
                for place in patch.upcoming(block, strip, quad):
                    self._prefetch(*place)
            with loop(inputs) as row:
                store(widened, row, 0, value=self.form.read(self.sheet, first + row, strip * STRIP, count=STRIP))
            with loop(STRIP // (2 * lanes)) as tile:
                outputs = [tile * 2 * lanes, (tile * 2 + 1) * lanes]
                for token, count in dsl.row_groups(*patch.tokens, _FLOAT_TOKENS):
                    places = [[patch.at(strip, token + each, output) for output in outputs] for each in range(count)]
                    sums = [[Register(load(*place, count=lanes)) for place in own] for own in places]
                    with loop(inputs) as row:
                        weights = [let(load(widened, row, output, count=lanes)) for output in outputs]
                        for each, own in enumerate(sums):
                            value = let(splat(load(self.x, token + each, first + row), lanes))
                            for weight, total in zip(weights, own, strict=True):
                                total.value = fma(weight, value, total.value)
                    for place, total in zip(itertools.chain(*places), itertools.chain(*sums), strict=True):
                        store(*place, value=total.value)

    def _prefetch(self, row: Expr, strip: Expr) -> None:
        for line in range(0, STRIP * self.form.itemsize, LINE):
            dsl.prefetch(dsl.address(self.sheet, row, strip * STRIP) + line)


@dataclass(frozen=True)
class PackedStrips:
    """Four rows, interleaved, are the operand of a dot-product instruction, just as in the tiled layout."""

    form: PackedSheet
    isa: Isa
    x: Buffer
    codes: Buffer
    scales: Buffer

    def add_active(self, patch: Patch, token: Expr) -> None:
        isa, bits, (active, ends) = self.isa, self.form.bits, self._active(patch, token)
        zero, outputs = isa.zero(bits), range(0, STRIP, isa.lanes)
        running = dsl.scratch(patch.strips[1] - patch.strips[0], len(outputs), element=dsl.dtype(zero))

        def totals(strip: Expr) -> list[tuple[Expr, ...]]:
            return [(running, strip - patch.strips[0], register) for register in range(len(outputs))]

        with loop(*patch.strips) as strip:
            for total in totals(strip):
                dsl.assign(*total, value=zero)

        def add_bundle(block: Block, bundle: Expr, is_last: bool) -> None:
            rows, upcoming, quads = active.inputs(bundle), active.inputs(bundle + 1), range(0, _ROWS, 4)
            values = [block.spread(load(active.values, _ROWS * bundle + quad, count=4)) for quad in quads]
            with loop(*patch.strips) as strip:
                for row in upcoming:
                    dsl.prefetch(dsl.address(self.codes, row, strip, 0))
                if is_last:
                    self._prefetch_scales(block.number, strip)
                registers = (self.form.quad(self.codes, rows[quad : quad + 4], strip, isa.lanes) for quad in quads)
                for output, place, *codes in zip(outputs, totals(strip), *registers, strict=True):
                    terms = [(isa.operand(each, bits), value) for each, value in zip(codes, values, strict=True)]
                    total = let(isa.multiply_add(load(*place), terms, bits))
                    dsl.assign(*place, value=zero if is_last else total)
                    if is_last:
                        self._add(patch, block, strip, token, output, isa.widen(total))

        with loop(*patch.blocks) as number:
            first, stop = (let(load(ends, number - patch.blocks[0] + end)) for end in (0, 1))
            with loop(first, stop - 1) as bundle:
                add_bundle(Block(isa, self.form.encoding, number), bundle, is_last=False)
            with dsl.when(first < stop):
                add_bundle(Block(isa, self.form.encoding, number), stop - 1, is_last=True)

    def add_all(self, patch: Patch) -> None:
        isa, unpacked = self.isa, dsl.scratch(QUADS, 4 * STRIP, element="uint8")

        def codes(tile: Expr, pair: Expr, half: int, output: int) -> Expr:
            return load(unpacked, 2 * pair + half, 4 * (tile * TILE + output), count=4 * isa.lanes)

        with loop(*patch.blocks) as number, loop(*patch.strips) as strip:
            block = Block(isa, self.form.encoding, number)
            self._prefetch_scales(number, strip)
            with loop(QUADS) as quad:
                rows = [number * BLOCK + 4 * quad + row for row in range(4)]
                for place in patch.upcoming(number, strip, quad):
                    dsl.prefetch(dsl.address(self.codes, *place, 0))
                for register, quads in enumerate(self.form.quad(self.codes, rows, strip, isa.lanes)):
                    store(unpacked, quad, 4 * isa.lanes * register, value=quads)
            for token, count in dsl.row_groups(*patch.tokens, isa.rows):
                inputs = [Row(self.x, token + row) for row in range(count)]
                with loop(STRIP // TILE) as tile:
                    for (row, output), dot in block.dots(partial(codes, tile), inputs).items():
                        self._add(patch, block, strip, token + row, tile * TILE + output, dot)

    def _active(self, patch: Patch, token: Expr) -> tuple[_Active, Buffer]:
        """Each block starts a new bundle, since it has its own scale. The buffer has their bounds."""
        active, ends = _Active(patch, "int8"), dsl.scratch(patch.most_blocks + 1, element="int64")
        store(ends, 0, value=index(0))
        with loop(*patch.blocks) as number:
            with loop(QUADS) as quad:
                levels = let(
                    bitcast(Block(self.isa, self.form.encoding, number).word(Row(self.x, token), quad), "int8")
                )
                for row in range(4):
                    active.offer(number * BLOCK + 4 * quad + row, dsl.part(levels, row, 1))
            store(ends, number - patch.blocks[0] + 1, value=active.pad())
        active.pad()
        return active, ends

    def _group(self, block: Expr) -> Expr:
        return tirx.truncdiv(block, self.form.group_size // BLOCK)

    def _prefetch_scales(self, block: Expr, strip: Expr) -> None:
        for line in (0, LINE):
            dsl.prefetch(dsl.address(self.scales, self._group(block) + 1, strip * STRIP) + line)

    def _add(self, patch: Patch, block: Block, strip: Expr, token: Expr, output: Expr | int, dot: Expr) -> None:
        place, lanes = patch.at(strip, token, output), self.isa.lanes
        steps = cast(load(self.scales, self._group(block.number), strip * STRIP + output, count=lanes), "float32")
        store(*place, value=block.add(load(*place, count=lanes), dot, Row(self.x, token), steps))
