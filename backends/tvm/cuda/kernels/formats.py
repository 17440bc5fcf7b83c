"""How kernels read a matrix, and write the results that a matmul reads. `..weights` describes the matrix's layout."""

from collections.abc import Sequence
from dataclasses import dataclass

from ..plan import CHUNK, TILE, MatrixFormat
from . import dsl
from .dsl import WARP, Expr, Memory, cast, let, wide

OCTET = 8
"""The rows of activations in one tensor-core product."""
_NEGATIVE_ZEROS = dsl.halves_of(-0.0)


@dataclass(frozen=True)
class Matrix:
    """Within a kernel. Its `tensors` are the addresses of the bit planes, and then of the scales."""

    format: MatrixFormat
    tensors: Sequence[Expr]
    chunks: Expr | int

    @property
    def _groups(self) -> Expr:
        return dsl.ceil_div(self.chunks * CHUNK, self.format.group_size)

    @property
    def registers(self) -> int:
        """What a lane holds of a chunk: the planes' words, then scales and offsets."""
        return self.format.bits + self.format.scale_words

    def tile(self, number: Expr) -> "Matrix":
        """The rest of the matrix, from this tile on."""
        starts = [let(address + wide(number) * wide(size)) for address, size in self._tile_bytes()]
        return Matrix(self.format, starts, self.chunks)

    def _tile_bytes(self) -> list[tuple[Expr, Expr]]:
        sizes = [self.chunks * (4 * WARP * bits) for bits in self.format.planes]
        if self.format.scale_words:
            sizes.append(self._groups * (4 * OCTET * self.format.scale_words))
        return list(zip(self.tensors, sizes, strict=True))

    def prefetch(self, tiles: Expr, threads: int) -> None:
        for address, size in self._tile_bytes():
            dsl.prefetch(address, tiles * size, dsl.thread(), threads)

    def fetch(self, chunk: Expr, lane: Expr, registers: Memory, *at: Expr | int) -> None:
        """A lane's part of a chunk of the first tile."""
        first = 0
        for address, bits in zip(self.tensors, self.format.planes, strict=False):
            for word in range(0, bits, count := min(bits, 4)):
                offset = 4 * ((chunk * bits + word) * WARP + lane * count)
                dsl.stream_words(registers.pointer(*at, first + word), address + wide(offset), count)
            first += bits
        if count := self.format.scale_words:
            group = (chunk * CHUNK + lane % 4 * 16) // self.format.group_size
            address = self.tensors[-1] + wide(4 * count * (group * OCTET + lane // 4))
            for word in range(count):
                dsl.stream_words(registers.pointer(*at, first + word), address + 4 * word, 1)

    def decode(self, registers: Memory, *at: Expr | int) -> list[Expr]:
        """The 16 pairs of float16 that `fetch` read: four operands of `mma`."""
        bits, words = self.format.bits, [registers[*at, word] for word in range(self.registers)]
        if not self.format.scale_words:
            return words[:bits]
        both = [[dsl.permute_bytes(word, 0, half) for half in (0x1010, 0x3232)] for word in words[bits : bits + 2]]
        scales, offsets = both[0], both[1] if self.format.has_offsets else [_NEGATIVE_ZEROS] * 2
        return [dsl.fma_halves(self._levels(words, pair), scales[pair % 2], offsets[pair % 2]) for pair in range(16)]

    def _levels(self, words: Sequence[Expr], pair: int) -> Expr:
        """A code is put into the mantissa of a power of two, where its lowest bit counts 1 (Kim et al., 2022)."""
        lowest = pair * self.format.planes[0] % 8
        lowest = lowest if lowest + self.format.bits <= 10 else 0  # Otherwise it can stay where it is in its byte.
        power, place = 2.0 ** (10 - lowest), 0
        value = dsl.halves_of(power)
        for bits in self.format.planes:
            word, shift = divmod(pair * bits, 16)
            moved = _shifted(words[place + word], shift - lowest - place)
            value = dsl.masked_or(moved, 0x10001 * (2**bits - 1) << lowest + place, value)
            place += bits
        return dsl.subtract_halves(value, dsl.halves_of(power + 2 ** (self.format.bits - 1)))

    def at(self, row: Expr, column: Expr) -> Expr:
        """One entry, as a float32."""
        own, chunk, is_low_row = self.tile(row // TILE), let(column // CHUNK), let(row % TILE // OCTET)
        lane, pair = let(row % OCTET * 4 + column % CHUNK // 16), let(column % 16 // 2 * 2 + is_low_row)
        code, place = 0, 0
        for address, bits in zip(own.tensors, self.format.planes, strict=False):
            word, count = let(pair * bits // 16), min(bits, 4)
            stored = dsl.memory_at(address, "int32")[
                (chunk * bits + word - word % count) * WARP + lane * count + word % count
            ]
            code += (stored >> pair * bits % 16 + column % 2 * 16 & 2**bits - 1) << place
            place += bits
        if not self.format.scale_words:
            return dsl.low_half(code)
        scales = dsl.memory_at(own.tensors[-1], "int16", OCTET, self.format.scale_words, 2)
        scale, *offset = (
            dsl.low_half(scales[column // self.format.group_size, row % OCTET, word, is_low_row])
            for word in range(self.format.scale_words)
        )
        return sum(offset, cast(code - 2 ** (self.format.bits - 1), "float32") * scale)


def _shifted(word: Expr, right: int) -> Expr:
    return word >> right if right >= 0 else word << -right


# Activations


def chunk_offset(row: Expr, chunks: Expr | int) -> Expr:
    """Where a row of float16 activations starts, in bytes."""
    return let(row // OCTET * chunks * (2 * OCTET * CHUNK) + row % OCTET * CHUNK)


def fetch_activations(address: Expr, chunk: Expr, lane: Expr, registers: Memory, *at: Expr | int) -> None:
    """The 16 columns of a chunk that a lane multiplies, from the row at `address`. A warp reads whole cache lines."""
    for half in range(2):
        offset = (2 * chunk + half) * (OCTET * CHUNK) + lane % 4 * 16
        dsl.load_words(registers.pointer(*at, 4 * half), address + wide(offset), 4)


@dataclass(frozen=True)
class Output:
    """Rows of float32, or of float16 in the order that `fetch_activations` reads."""

    is_half: bool = False
    exponent: int = 0
    """Values are divided by this power of two, if they would be too large for float16."""

    def write(self, address: Expr, width: Expr | int, row: Expr, column: Expr, value: Expr) -> None:
        if not self.is_half:
            dsl.memory_at(address)[row * width + column] = value
            return
        half = column // CHUNK * 2 + column % 16 // 8
        start = address + wide(chunk_offset(row, dsl.ceil_div(width, CHUNK)))
        place = half * (OCTET * CHUNK // 2) + column % CHUNK // 16 * 8 + column % 8
        dsl.memory_at(start, "int16")[place] = dsl.pack_halves(value * 2.0**-self.exponent)


def power_of_two(exponent: Expr) -> Expr:
    return let(dsl.bitcast(let((dsl.integer(exponent) + 127) << 23), "float32"))
