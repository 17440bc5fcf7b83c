"""How the kernels read stored weights and rounded activations."""

from dataclasses import dataclass

from tvm import tirx

from infopt.ir.packing import BLOCK, LINE, PLANES, QUADS, TILE, round_up

from .dsl import Array, Buffer, Expr, bitcast, cast, like, load, splat

SCALE, OFFSET, BLOCK_WORDS = QUADS, QUADS + 1, QUADS + 2
"""A block of rounded activations is ten 32-bit words: 32 int8, their scale, and an offset that undoes the zero
point of the weights they will meet: minus that zero point times their scaled sum."""


def rounded_width(width: int) -> int:
    """The words in a row of rounded activations."""
    return round_up(width, BLOCK) // BLOCK * BLOCK_WORDS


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
    """An integer weight in the layout of `infopt.ir.packing`."""

    shape: tuple[int, ...]
    bits: int
    group_size: int

    @property
    def tiles(self) -> int:
        return round_up(self.shape[0], TILE) // TILE

    @property
    def arrays(self) -> tuple[Array, ...]:
        inputs = round_up(self.shape[1], self.group_size)
        codes = Array((self.tiles, inputs // BLOCK, self.bits, LINE), "uint8")
        return codes, Array((self.tiles, inputs // self.group_size, TILE), "float16")

    def codes(
        self, buffer: Buffer, block: tuple[Expr, ...], pair: Expr, half: int, output: Expr | int, outputs: int
    ) -> Expr:
        """The codes of quad `2 * pair + half`, a byte each, for `outputs` of the tile from `output` on."""
        total, place = None, 0
        for size in PLANES[self.bits]:
            if size == 8:
                return load(buffer, *block, 2 * pair + half, 4 * output, count=4 * outputs)
            line, slot = tirx.truncdiv(pair, 4 // size), tirx.truncmod(pair, 4 // size) * 2 + half
            # Few targets shift bytes. Shifting pairs of them does as well, since the mask drops what crosses over.
            words = bitcast(load(buffer, *block, place + line, 4 * output, count=4 * outputs), "uint16")
            low = tirx.shift_right(words, splat(cast(slot * size, "uint16"), 2 * outputs))
            field = tirx.shift_left(tirx.bitwise_and(low, like(0x101 * (2**size - 1), low)), like(place, low))
            total, place = field if total is None else tirx.bitwise_or(total, field), place + size
        return bitcast(total, "uint8")
