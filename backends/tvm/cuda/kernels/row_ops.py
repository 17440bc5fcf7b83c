"""The ops that work within one token's row. `rowwise` fuses them."""

import itertools
from dataclasses import dataclass
from typing import Any

from tvm import tirx

from infopt.ir.ops import Piece

from ..plan import CHUNK, MatrixFormat
from . import dsl
from .dsl import WARP, Expr, Register, cast, integer, let, loop, select
from .formats import Matrix, Output
from .functions import Function
from .rowwise import Map, Sink


def _run(column: Expr, size: int, width: int) -> Expr | int:
    """The compiler cannot tell when a row has only one."""
    return 0 if size == width else let(column // size)


@dataclass(frozen=True)
class Pointwise(Map):
    function: Function

    def at(self, column: Expr, *operands: Any) -> Expr:
        return self.function(*(x(column) for x in operands))


@dataclass(frozen=True)
class Sparsify(Map):
    def at(self, column: Expr, *operands: Any) -> Expr:
        x, generated, thresholds = operands
        value = x(column)
        return select(tirx.all(generated(0) > 0, tirx.abs(value) < thresholds(column)), 0.0, value)


@dataclass(frozen=True)
class Rearrange(Map):
    pieces: tuple[Piece, ...]

    def at(self, column: Expr, *operands: Any) -> Expr:
        *offsets, size = itertools.accumulate((piece.length for piece in self.pieces), initial=0)
        run, inner = let(column // size), let(column % size)
        which, place = dsl.constant(0), dsl.constant(0)
        for offset, piece in zip(offsets, self.pieces, strict=True):
            own = piece.start + run * piece.stride + (inner - offset) * piece.step
            which, place = let(select(inner >= offset, piece.operand, which)), let(select(inner >= offset, own, place))
        value = dsl.constant(0.0)
        for number in sorted({piece.operand for piece in self.pieces}):
            value = let(select(which == number, operands[number](select(which == number, place, 0)), value))
        return value


@dataclass(frozen=True)
class Gather(Map):
    """The row of another tensor that an index names."""

    stride: int
    start: int
    dtype: str

    def at(self, column: Expr, *operands: Any) -> Expr:
        index, source = operands
        return cast(dsl.memory_at(source, self.dtype)[integer(index(0)) * self.stride + self.start + column], "float32")


@dataclass(frozen=True)
class Lookup(Map):
    format: MatrixFormat
    exponent: int
    rows: int
    offset: int
    default_row: int | None

    def at(self, column: Expr, *operands: Any) -> Expr:
        index, *table = operands
        row = let(integer(index(0)) + self.offset)
        row = row if self.default_row is None else let(select(row < self.rows, row, self.default_row))
        return Matrix(self.format, table, -(-self.width // CHUNK)).at(row, column) * 2.0**self.exponent


@dataclass(frozen=True)
class ToHalves(Sink):
    """For tensor cores. Each run of `size` columns becomes a row."""

    size: int
    output: Output

    def store(self, token: Expr, column: Expr, value: Expr, *operands: Any) -> None:
        run = _run(column, self.size, self.width)
        row = let(token * (self.width // self.size) + run)
        self.output.write(operands[0], self.size, row, let(column - run * self.size), value)


# Norms and changes of basis


@dataclass(frozen=True)
class Centre(Map):
    size: int

    def at(self, column: Expr, *operands: Any) -> Expr:
        x, sums = operands
        return x(column) - sums(_run(column, self.size, self.width)) * (1 / self.size)


@dataclass(frozen=True)
class Normalize(Map):
    size: int
    eps: float
    vectors: tuple[Function, ...]
    """What to do with each of the vectors, which are as long as a run."""

    def at(self, column: Expr, *operands: Any) -> Expr:
        x, squares, *vectors = operands
        value = x(column) * tirx.rsqrt(squares(_run(column, self.size, self.width)) * (1 / self.size) + self.eps)
        for function, vector in zip(self.vectors, vectors, strict=True):
            value = function(value, vector(column - _run(column, self.size, self.width) * self.size))
        return value


@dataclass(frozen=True)
class Waves(Map):
    """The cosines of a position's angles, and then the sines."""

    amplitude: float

    def at(self, column: Expr, *operands: Any) -> Expr:
        (position, frequencies), pairs = operands, self.width // 2
        return dsl.sine(position(0) * frequencies(column % pairs), 1 - column // pairs) * float(self.amplitude)


@dataclass(frozen=True)
class Rotary(Map):
    head_size: int
    pairs: int

    def at(self, column: Expr, *operands: Any) -> Expr:
        (x, waves), inner, pairs = operands, let(column % self.head_size), self.pairs
        is_low, is_turned = let(inner < pairs), let(inner < 2 * pairs)
        own, partner = x(column), x(column + select(is_low, pairs, select(is_turned, -pairs, 0)))
        turned = own * waves(inner % pairs) + select(is_low, -partner, partner) * waves(pairs + inner % pairs)
        return select(is_turned, turned, own)


@dataclass(frozen=True)
class Hadamard(Map):
    """A lane sums the columns of its run that lie a warp apart, and shuffles do the rest."""

    size: int
    needs_whole_warp = True

    def at(self, column: Expr, *operands: Any) -> Expr:
        (x,), total = operands, Register(0.0)
        with dsl.unrolled(max(self.size // WARP, 1)) as number:
            other = x(column ^ column % self.size // WARP * WARP ^ number * WARP)
            is_odd = tirx.popcount(cast(column & number * WARP, "uint32")) % 2 == 1
            total.value += select(is_odd, -other, other)
        value = let(total.value)
        for distance in (2**bit for bit in range(min(self.size, WARP).bit_length() - 1)):
            value = let(dsl.shuffle_xor(value, distance) + select(column & distance == 0, value, -value))
        return value * self.size**-0.5


# Routing


@dataclass(frozen=True)
class Ranks(Map):
    """How many columns of its run come before each, in falling order. Ties go to the first."""

    size: int
    rereads = True

    def at(self, column: Expr, *operands: Any) -> Expr:
        (x,), rank, first = operands, Register(0.0), let(column - column % self.size)
        own = x(column)
        with loop(self.size) as number:
            other = x(first + number)
            rank.value += select(tirx.any(other > own, tirx.all(other == own, first + number < column)), 1.0, 0.0)
        return rank.value


@dataclass(frozen=True)
class Firsts(Map):
    """The places of each run that have the first `k` ranks."""

    size: int
    k: int
    rereads = True

    def at(self, column: Expr, *operands: Any) -> Expr:
        (ranks,), place, wanted = operands, Register(0), let(cast(column % self.k, "float32"))
        with loop(self.size) as number:
            place.value = select(ranks(column // self.k * self.size + number) == wanted, number, place.value)
        return cast(place.value, "float32")


@dataclass(frozen=True)
class Take(Map):
    size: int
    k: int

    def at(self, column: Expr, *operands: Any) -> Expr:
        x, places = operands
        return x(column // self.k * self.size + integer(places(column)))


@dataclass(frozen=True)
class ExpertRows(Map):
    rows: int
    size: int

    def at(self, column: Expr, *operands: Any) -> Expr:
        choices, table = operands
        row = integer(choices(column // self.size))
        return dsl.memory_at(table)[select(row < 0, self.rows - 1, row) * self.size + column % self.size]


@dataclass(frozen=True)
class Mix(Map):
    k: int
    rereads = True

    def at(self, column: Expr, *operands: Any) -> Expr:
        (x, shares), total = operands, Register(0.0)
        with loop(self.k) as choice:
            total.value += x(choice * self.width + column) * shares(choice)
        return total.value
