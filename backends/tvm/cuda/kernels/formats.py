"""How kernels read a matrix, and write the results that a matmul reads. `..weights` describes the matrix's layout."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ..plan import CHUNK, TILE, MatrixFormat
from . import dsl
from .dsl import WARP, Expr, Memory, cast, let, wide

OCTET = 8
"""The rows of activations in one tensor-core product."""
_HALF_BYTES = OCTET * CHUNK
"""Of an octet's chunk, in float16."""
_NEGATIVE_ZEROS = dsl.halves_of(-0.0)


@dataclass(frozen=True)
class Matrix:
    """Within a kernel. Its `tensors` are the addresses of the bit planes, and then of the scales."""

    format: MatrixFormat
    tensors: Sequence[Expr]
    chunks: int

    @property
    def registers(self) -> int:
        """What a lane holds of a chunk: the planes' words, then scales and offsets."""
        return self.format.bits + self.format.scale_words

    def tile(self, number: Expr) -> "Matrix":
        """The rest of the matrix, from this tile on."""
        starts = [let(address + wide(number) * wide(size)) for address, size in self._tile_bytes()]
        return Matrix(self.format, starts, self.chunks)

    def _tile_bytes(self) -> list[tuple[Expr, int]]:
        sizes = [self.chunks * 4 * WARP * bits for bits in self.format.planes]
        if self.format.scale_words:
            sizes.append(-(-self.chunks * CHUNK // self.format.group_size) * 4 * OCTET * self.format.scale_words)
        return list(zip(self.tensors, sizes, strict=True))

    def prefetch(self, tiles: Expr, threads: int) -> None:
        for address, size in self._tile_bytes():
            dsl.prefetch(address, tiles * size, dsl.thread(), threads)

    def fetcher(self, first: Expr) -> Callable[..., None]:
        """Loads the lane's part of the chunk that lies so far after the `first`, into registers at some indexes.

        All that does not depend on that distance is added up here, so a constant one costs no instruction.
        """
        form, lane, stride = self.format, dsl.lane(), 4 * OCTET * self.format.scale_words
        planes = [
            let(address + wide(4 * (first * bits * WARP + lane * min(bits, 4))))
            for address, bits in zip(self.tensors, form.planes, strict=False)
        ]
        column = let(first * CHUNK + lane % 4 * 16)
        scales = let(self.tensors[-1] + wide(column // form.group_size * stride + lane // 4 * 4 * form.scale_words))

        def fetch(distance: Expr, registers: Memory, *at: Expr | int) -> None:
            place = 0
            for address, bits in zip(planes, form.planes, strict=True):
                for word in range(0, bits, count := min(bits, 4)):
                    offset = wide(distance) * (4 * WARP * bits) + 4 * WARP * word
                    dsl.stream_words(registers.pointer(*at, place + word), address + offset, count)
                place += bits
            if CHUNK % form.group_size:
                groups = wide((column + distance * CHUNK) // form.group_size - column // form.group_size)
            else:
                groups = wide(distance) * (CHUNK // form.group_size)
            for word in range(form.scale_words):
                dsl.stream_words(registers.pointer(*at, place + word), scales + groups * stride + 4 * word, 1)

        return fetch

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


def _offset(row: Expr, chunks: int, chunk: Expr | int, quarter: Expr) -> Expr:
    """In bytes, where the first half of 16 float16 activations lies. A warp's loads cover whole cache lines."""
    return wide((row // OCTET * chunks + chunk) * (2 * _HALF_BYTES) + row % OCTET * CHUNK + quarter * 16)


def activations(address: Expr, row: Expr, chunks: int, first: Expr | int = 0) -> Expr:
    """Where the columns lie that this lane multiplies, in a row's `first` chunk."""
    return let(address + _offset(let(row), chunks, first, dsl.thread() % 4))


def fetch_activations(address: Expr, distance: Expr, registers: Memory, *at: Expr | int) -> None:
    """From the chunk that lies so far after those `activations`."""
    for half in range(2):
        dsl.load_words(registers.pointer(*at, 4 * half), address + (wide(distance) * 2 + half) * _HALF_BYTES, 4)


@dataclass(frozen=True)
class Output:
    """Rows of float32, or of float16 in the order that `fetch_activations` reads."""

    is_half: bool = False
    exponent: int = 0
    """Values are divided by this power of two, if they would be too large for float16."""

    def write(self, address: Expr, width: int, row: Expr, column: Expr, value: Expr) -> None:
        if not self.is_half:
            dsl.memory_at(address)[row * width + column] = value
            return
        start = address + _offset(row, -(-width // CHUNK), column // CHUNK, column % CHUNK // 16)
        stored = dsl.memory_at(start, "int16", _HALF_BYTES // 2)
        stored[column % 16 // 8, column % 8] = dsl.pack_halves(value * 2.0**-self.exponent)
