"""How the kernels read stored weights and rounded activations."""

from collections.abc import Sequence
from dataclasses import dataclass

from tvm import tirx

from infopt.ir.weights import InputMajor, IntegerEncoding, Tiled
from infopt.ir.weights.packing import BLOCK, OCTET, PLANES, QUADS, STRIP, TILE, fields, round_up, runs

from .dsl import Array, Buffer, Expr, bitcast, cast, index, lanes, let, like, load, part, splat
from .isa import Isa

SCALE, SUMS = QUADS, QUADS + 1


@dataclass(frozen=True)
class Rounded:
    """Activations as they are rounded for weights of one encoding.

    A block of them is 32-bit words: 32 int8, their scale, and their scaled sum over each of the weights' groups.
    """

    groups: int
    """In a block."""
    factor: int
    """Of the sums. It is minus the weights' zero point, which they then undo, or 1 if they are to meet offsets."""
    is_bounded: bool = False
    """As `Avx2Bounded` needs."""

    @classmethod
    def of(cls, encoding: IntegerEncoding, isa: Isa) -> "Rounded":
        factor = 1 if encoding.has_offsets else -isa.zero_point(encoding.bits)
        return cls(encoding.groups_per_block, factor, isa.bounds_sums and encoding.bits == 8)

    @property
    def block_words(self) -> int:
        return SUMS + self.groups

    def words(self, width: int) -> int:
        """In a row."""
        return round_up(width, BLOCK) // BLOCK * self.block_words


@dataclass(frozen=True)
class Floats:
    """A float weight in row-major order."""

    shape: tuple[int, ...]
    dtype: str

    @property
    def element(self) -> str:
        return "uint16" if self.dtype == "bfloat16" else self.dtype

    @property
    def arrays(self) -> tuple[Array, ...]:
        return (Array(self.shape, self.element),)

    def read(self, buffer: Buffer, *at: Expr | int, count: int = 1) -> Expr:
        stored = load(buffer, *at, count=count)
        if self.dtype == "bfloat16":
            words = cast(stored, "uint32")
            return bitcast(tirx.shift_left(words, like(16, words)), "float32")
        return cast(stored, "float32")


@dataclass(frozen=True)
class Packed:
    """An integer weight in the `Tiled` layout."""

    shape: tuple[int, ...]
    encoding: IntegerEncoding

    @property
    def bits(self) -> int:
        return self.encoding.bits

    @property
    def group_size(self) -> int:
        return self.encoding.group_size

    @property
    def tiles(self) -> int:
        return round_up(self.shape[0], TILE) // TILE

    @property
    def arrays(self) -> tuple[Array, ...]:
        codes, scales = Tiled.shapes(self.shape, self.encoding)
        return Array(codes, "uint8"), Array(scales, "float16")

    def group(self, block: Expr, number: int) -> Expr:
        """The group that is the block's first or second."""
        if self.group_size < BLOCK:
            return let(block * self.encoding.groups_per_block + number)
        return let(tirx.truncdiv(block, self.group_size // BLOCK))

    def codes(
        self, buffer: Buffer, block: tuple[Expr, ...], pair: Expr, half: int, output: Expr | int, outputs: int
    ) -> Expr:
        """The codes of quad `2 * pair + half`, a byte each, for `outputs` of the tile from `output` on."""
        total, place = None, 0
        for size in PLANES[self.bits]:
            if size == 8:
                return load(buffer, *block, 2 * pair + half, 4 * output, count=4 * outputs)
            line, slot = tirx.truncdiv(pair, 4 // size), tirx.truncmod(pair, 4 // size) * 2 + half
            line_bytes = load(buffer, *block, place + line, 4 * output, count=4 * outputs)
            field = _field(line_bytes, slot * size, size, place)
            total, place = field if total is None else tirx.bitwise_or(total, field), place + size
        return total


@dataclass(frozen=True)
class Bytes:
    """An integer weight in the `ByteRows` layout, with a scale for each block."""

    shape: tuple[int, ...]

    @property
    def arrays(self) -> tuple[Array, ...]:
        rows, columns = self.shape[0], round_up(self.shape[1], BLOCK)
        return Array((rows, columns), "uint8"), Array((rows, columns // BLOCK), "float16")

    @staticmethod
    def levels(codes: Buffer, row: Expr, column: Expr, count: int) -> Expr:
        stored = load(codes, row, column, count=count)
        return cast(bitcast(tirx.bitwise_xor(stored, like(128, stored)), "int8"), "float32")

    @staticmethod
    def scale(scales: Buffer, row: Expr, column: Expr) -> Expr:
        return cast(load(scales, row, tirx.truncdiv(column, BLOCK)), "float32")


@dataclass(frozen=True)
class FloatSheet(Floats):
    """Float weights side by side, in the `InputMajor` layout. The shape is `(columns, inputs)`."""

    @property
    def itemsize(self) -> int:
        return 4 if self.dtype == "float32" else 2

    @property
    def arrays(self) -> tuple[Array, ...]:
        return (Array(self.shape[::-1], self.element),)


@dataclass(frozen=True)
class PackedSheet(Packed):
    """The same for integer weights."""

    @property
    def arrays(self) -> tuple[Array, ...]:
        codes, scales = InputMajor.shapes(self.shape, self.encoding)
        return Array(codes, "uint8"), Array(scales, "float16")

    def quad(self, buffer: Buffer, rows: Sequence[Expr], strip: Expr, width: int) -> list[Expr]:
        """A strip's codes for four inputs, a byte each, as registers of `width` outputs."""
        lines, octets = [], []
        for run in runs(self.bits):
            start, count = OCTET * run.start, OCTET * len(run)
            lines += _interleave([let(load(buffer, row, strip, start, count=count)) for row in rows])
        for octet in range(STRIP // OCTET):
            parts = [_field(lines[line], *rest) for line, *rest in fields(self.bits, octet)]
            octets.append(parts[0] if len(parts) == 1 else tirx.bitwise_or(*parts))
        if width < OCTET:
            return [part(octet, start, 4 * width) for octet in octets for start in range(0, 4 * OCTET, 4 * width)]
        return octets if width == OCTET else [tirx.Shuffle(octets[at : at + 2], [*range(64)]) for at in range(0, 8, 2)]


def _field(line: Expr, shift: Expr | int, size: int, place: int) -> Expr:
    """`size` bits of each byte, moved from `shift` to `place`."""
    if size == 8:
        return line
    # Few targets shift bytes. Shifting pairs of them does as well, since the mask drops what crosses over.
    words = bitcast(line, "uint16")
    low = tirx.shift_right(words, splat(cast(index(shift), "uint16"), lanes(words)))
    return bitcast(tirx.shift_left(tirx.bitwise_and(low, like(0x101 * (2**size - 1), low)), like(place, low)), "uint8")


def _interleave(rows: Sequence[Expr]) -> list[Expr]:
    """From a run of each of four rows, the run's lines with those rows' bytes side by side.

    Bytes are zipped and then pairs of bytes, and no shuffle crosses the middle of a register.
    """
    size = lanes(rows[0])
    quarter = size // 4
    order = [(2 * half + high) * quarter + at for high in (0, 1) for half in (0, 1) for at in range(quarter)]

    def zipped(pair: Sequence[Expr], places: Sequence[int]) -> Expr:
        return let(tirx.Shuffle(list(pair), [place + side for place in places for side in (0, size)]))

    pairs = [bitcast(zipped(rows[first : first + 2], order), "uint16") for first in (0, 2)]
    lines = [[start + half + at for half in (0, size // 2) for at in range(4)] for start in range(0, size // 2, 4)]
    return [bitcast(zipped(pairs, [order.index(byte) for byte in line]), "uint8") for line in lines]
