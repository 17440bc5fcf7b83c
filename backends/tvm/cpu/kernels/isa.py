"""The instruction sets, behind the one thing they do differently: dot products of bytes.

A vector of weight codes holds four consecutive inputs in each 32-bit lane, one output to a lane. It meets a quad:
four int8 activations, repeated in every lane.
"""

import functools
import operator
from collections.abc import Collection, Sequence

from tvm import tirx

from . import dsl
from .dsl import Expr, bitcast, dtype, intrinsic, let, like, splat


class Isa:
    """The portable fallback, which the others specialize."""

    name = "portable"
    lanes = 8
    """32-bit lanes in a register."""
    rows = 2
    """Tokens whose sums for one tile of outputs fit in the registers."""
    registers = ""
    """The name of the vector registers in an assembly constraint, where `settle` needs it."""
    bounds_sums = False
    """Whether activations that meet 8-bit codes must be rounded as `Avx2Bounded` says."""

    def for_encoders(self) -> "Isa":
        """Its counterpart for a program that is bound by arithmetic alone."""
        return self

    def operand(self, codes: Expr, bits: int) -> Expr:
        """Get unsigned codes ready for `multiply_add`. The work is shared by all the tokens."""
        return let(bitcast(codes, "int8") if bits < 8 else _signed(codes))

    def zero_point(self, bits: int) -> int:
        """What is still to be subtracted from each code after `operand`."""
        return 2 ** (bits - 1) if bits < 8 else 0

    def zero(self, bits: int) -> Expr:
        """A block's running sum, before its first term."""
        return splat(0, self.lanes, "int32")

    def multiply_add(self, total: Expr, terms: Sequence[tuple[Expr, Expr]], bits: int) -> Expr:
        """Add one or two `(operand, quad)` products to a running sum."""
        for operand, quad in terms:
            total = self.dot(total, operand, quad)
        return total

    def dot(self, total: Expr, operand: Expr, quad: Expr) -> Expr:
        """Add each lane's four products to int32 `total`. Any target can take bytes out of lanes by shifts."""
        for byte in range(4):
            total += _signed_byte(operand, byte) * _signed_byte(quad, byte)
        return total

    def settle(self, total: Expr) -> Expr:
        """Have a running sum computed here, in a register.

        Left alone, LLVM finishes one token's sum before it starts the next, and spills the unpacked weights.
        """
        return dsl.pin(total, self.registers) if self.registers else let(total)

    def widen(self, total: Expr) -> Expr:
        """A finished running sum as int32 lanes."""
        return total


def _signed_byte(value: Expr, byte: int) -> Expr:
    words = bitcast(value, "int32")
    return tirx.shift_right(tirx.shift_left(words, like(24 - 8 * byte, words)), like(24, words))


def _signed(codes: Expr) -> Expr:
    """8-bit codes less 128."""
    return bitcast(tirx.bitwise_xor(codes, like(128, codes)), "int8")


class Avx2(Isa):
    """`pmaddubsw` multiplies unsigned by signed bytes and sums pairs into int16, which narrow codes fill slowly."""

    name = "AVX2"
    lanes, rows, registers = 8, 4, "v"

    def for_encoders(self) -> Isa:
        return Avx2Bounded()

    def zero(self, bits: int) -> Expr:
        return splat(0, 16, "int16") if bits <= 4 else super().zero(bits)

    def multiply_add(self, total: Expr, terms: Sequence[tuple[Expr, Expr]], bits: int) -> Expr:
        sums = [self._pairs(operand, quad, bits) for operand, quad in terms]
        # A pair of products is at most 2 * 127 * (2 ** bits - 1). int16 holds eight such at 4 bits, and two at 6.
        if bits > 6 and not self.bounds_sums:
            sums = [self.widen(pairs) for pairs in sums]
        both = functools.reduce(operator.add, sums)
        return total + (both if bits <= 4 else self.widen(both))

    def _pairs(self, operand: Expr, quad: Expr, bits: int) -> Expr:
        if bits == 8 and not self.bounds_sums:  # Full bytes would saturate a pair. |w| * (x * sign(w)) cannot.
            quad = intrinsic("int8x32", "x86.avx2.psign.b", quad, operand)
            operand = intrinsic("int8x32", "abs", operand, tirx.const(False, "bool"))
        return intrinsic("int16x16", "x86.avx2.pmadd.ub.sw", operand, quad)

    def widen(self, total: Expr) -> Expr:
        return total if dtype(total) == "int32x8" else intrinsic("int32x8", "x86.avx2.pmadd.wd", total, like(1, total))


class Avx2Bounded(Avx2):
    """Multiplies 8-bit codes as cheaply as 6-bit ones, for about half a bit of the activations' precision.

    An int16 lane sums four products: of activations 0, 1, 4 and 5 of a run of eight, or of the others. They are scaled
    so that those of one sign add up to at most 128. Then no codes of up to 255 can overflow the lane.
    """

    bounds_sums = True

    def operand(self, codes: Expr, bits: int) -> Expr:
        return let(bitcast(codes, "int8"))

    def zero_point(self, bits: int) -> int:
        return 2 ** (bits - 1)


class AvxVnni(Isa):
    """`vpdpbusd` multiplies unsigned by signed bytes and sums each lane's four into int32."""

    name = "AVX-VNNI"
    lanes, rows, registers = 8, 4, "v"

    def operand(self, codes: Expr, bits: int) -> Expr:
        return let(codes)

    def zero_point(self, bits: int) -> int:
        return 2 ** (bits - 1)

    def dot(self, total: Expr, operand: Expr, quad: Expr) -> Expr:
        return intrinsic(dtype(total), f"x86.avx512.vpdpbusd.{32 * self.lanes}", total, operand, quad)


class Avx512Vnni(AvxVnni):
    name = "AVX-512 VNNI"
    lanes, rows, registers = 16, 8, ""  # A whole block of weights fits beside the sums.


class NeonDot(Isa):
    """`sdot` multiplies signed bytes and sums each lane's four into int32."""

    name = "NEON dot product"
    lanes, rows, registers = 4, 4, "w"

    def dot(self, total: Expr, operand: Expr, quad: Expr) -> Expr:
        return intrinsic("int32x4", "aarch64.neon.sdot", total, operand, quad)


_BY_FEATURE: dict[str, Isa] = {
    "avx512vnni": Avx512Vnni(),
    "avxvnni": AvxVnni(),
    "avx2": Avx2(),
    "dotprod": NeonDot(),
}


def best_isa(features: Collection[str]) -> Isa:
    """The fastest instruction set among a CPU's LLVM features."""
    return next((isa for feature, isa in _BY_FEATURE.items() if feature in features), Isa())
