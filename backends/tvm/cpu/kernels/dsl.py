"""The few constructs that the kernels are written in: loops, named values, registers and vector memory access.

Python runs while a kernel is being built, so a Python `for` is unrolled and a `with loop(...)` is a real loop.
Vectors may have any number of lanes. LLVM splits them into the target's registers.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import tvm
from tvm import tirx
from tvm.script.ir_builder import IRBuilder
from tvm.tirx.script import builder as T

Expr = Any
Buffer = Any


@dataclass(frozen=True)
class Array:
    """The type of a kernel's argument. A first extent of None is known only at run time."""

    shape: tuple[int | None, ...]
    dtype: str = "float32"


def prim_func(parameters: Sequence[Array | None], body: Callable[..., None]) -> tirx.PrimFunc:
    """A function that runs `body` on its arguments, which are buffers, or integers where the type is None."""
    with IRBuilder() as builder, T.prim_func(is_private=True, s_tir=True):
        T.func_attr({"tirx.noalias": True})
        body(*(T.arg(f"argument{number}", _parameter(array)) for number, array in enumerate(parameters)))
    return builder.get()


def _parameter(array: Array | None) -> Expr:
    if array is None:
        return tirx.Var("", "int64")
    shape = [tirx.Var("extent", "int64") if extent is None else index(extent) for extent in array.shape]
    return T.buffer(shape, array.dtype, layout=None)


@dataclass(frozen=True)
class Columns:
    """Where a value lies: from column `start` of rows that are `stride` wide."""

    stride: int
    start: int


# Values


def dtype(value: Expr) -> str:
    return str(value.ty.dtype)


def lanes(value: Expr) -> int:
    return int(tvm.DataType(dtype(value)).lanes)


def vector(element: str, count: int) -> str:
    return element if count == 1 else f"{element}x{count}"


def index(value: Expr | int) -> Expr:
    return tirx.const(value, "int64") if isinstance(value, int) else cast(value, "int64")


def ceil_div(count: Expr, size: Expr | int) -> Expr:
    return tirx.truncdiv(count + (size - 1), size)


def let(value: Expr) -> Expr:
    """Compute `value` here, once."""
    return T.Bind(value)


def splat(value: Expr | float, count: int, element: str = "float32") -> Expr:
    scalar = tirx.const(value, element) if isinstance(value, int | float) else value
    return scalar if count == 1 else tirx.Broadcast(scalar, count)


def like(value: float, other: Expr) -> Expr:
    """A constant of the same type as `other`."""
    return splat(value, lanes(other), dtype(other).split("x")[0])


def cast(value: Expr, element: str) -> Expr:
    wanted = vector(element, lanes(value))
    return value if dtype(value) == wanted else tirx.Cast(wanted, value)


def bitcast(value: Expr, element: str) -> Expr:
    """The same bits as elements of another type, and as many of them as fit."""
    bits = lanes(value) * tvm.DataType(dtype(value)).bits
    return tirx.reinterpret(vector(element, bits // tvm.DataType(element).bits), value)


def part(value: Expr, start: int, count: int) -> Expr:
    return tirx.Shuffle([value], list(range(start, start + count)))


def intrinsic(result: str, name: str, *operands: Expr) -> Expr:
    return tirx.call_llvm_pure_intrin(result, f"llvm.{name}", *operands)


def fma(a: Expr, b: Expr, c: Expr) -> Expr:
    """`a * b + c`, in one rounding where the target can."""
    return intrinsic(dtype(c), "fmuladd", a, b, c)


def pin(value: Expr, registers: str) -> Expr:
    """`value`, through an empty line of assembly that nothing is moved across. TIR has none, so it is linked in."""
    words = bitcast(value, "int32")
    kind, name = f"<{lanes(words)} x i32>", f"infopt_pin_{lanes(words)}"
    source = f"""
    define linkonce_odr {kind} @{name}({kind} %value) {{
      %same = call {kind} asm sideeffect "", "={registers},0,~{{memory}}"({kind} %value)
      ret {kind} %same
    }}
    """
    with T.attr(0, "pragma_import_llvm", source):
        T.evaluate(0)
    return let(bitcast(let(tirx.call_extern(dtype(words), name, words)), dtype(value).split("x")[0]))


def fold(combine: Callable[[Expr, Expr], Expr], value: Expr) -> Expr:
    """Reduce a power of two of lanes to a scalar, by halves."""
    value = let(value)
    while (half := lanes(value) // 2) > 0:
        value = let(combine(part(value, 0, half), part(value, half, half)))
    return value


# Memory


def _indices(at: Sequence[Expr | int], count: int) -> list[Expr]:
    *outer, last = (index(part) for part in at)
    return [*outer, last if count == 1 else tirx.Ramp(last, index(1), count)]


def load(buffer: Buffer, *at: Expr | int, count: int = 1) -> Expr:
    """`count` consecutive elements."""
    return tirx.BufferLoad(buffer, _indices(at, count))


def store(buffer: Buffer, *at: Expr | int, value: Expr) -> None:
    T.buffer_store(buffer, value, _indices(at, lanes(value)))


def assign(buffer: Buffer, *at: Expr | int, value: Expr) -> None:
    """Store one element, in a buffer whose elements may be vectors."""
    T.buffer_store(buffer, value, _indices(at, 1))


def address(buffer: Buffer, *at: Expr | int) -> Expr:
    """An element's address as an integer, so that it can be chosen and moved by arithmetic."""
    return tirx.reinterpret("int64", tirx.address_of(load(buffer, *at)))


def buffer_at(location: Expr, shape: Sequence[Expr | int], element: str) -> Buffer:
    return buffer_over(location, [index(extent) for extent in shape], element)


def buffer_over(location: Expr, extents: Sequence[Expr | int], element: str) -> Buffer:
    """The same, indexed by integers of the extents' own type."""
    pointer = tvm.ir.PointerType(tvm.ir.PrimType(element), "global")
    return T.decl_buffer(extents, element, data=let(tirx.reinterpret(pointer, location)), layout=None)


def prefetch(location: Expr) -> None:
    """Start reading the cache line at an `address`, which need not be valid."""
    T.evaluate(tirx.call_llvm_intrin("void", "llvm.prefetch", tirx.reinterpret("handle", location), 0, 3, 1))


def scratch(*shape: Expr | int, element: str = "float32") -> Buffer:
    """Memory for the enclosing block: on the stack, or from the thread's pool if its size is not a constant."""
    on_stack = {"disable_lower_builtin": True} if all(isinstance(extent, int) for extent in shape) else {}
    return T.alloc_buffer([index(extent) for extent in shape], element, layout=None, annotations=on_stack)


class Register:
    """A variable that can be assigned, for what a loop carries."""

    def __init__(self, initial: Expr) -> None:
        self._buffer = scratch(1, element=dtype(initial))
        self.value = initial

    @property
    def value(self) -> Expr:
        return load(self._buffer, 0)

    @value.setter
    def value(self, value: Expr) -> None:
        assign(self._buffer, 0, value=value)


@dataclass(frozen=True)
class Row:
    """One token's part of a value."""

    buffer: Buffer
    token: Expr
    start: Expr | int = 0

    def read(self, column: Expr | int, count: int = 1) -> Expr:
        return load(self.buffer, self.token, self.start + column, count=count)

    def write(self, column: Expr | int, value: Expr) -> None:
        store(self.buffer, self.token, self.start + column, value=value)


# Control


def loop(start: Expr | int, stop: Expr | int | None = None) -> Any:
    bounds = (0, start) if stop is None else (start, stop)
    return T.serial(*(index(bound) for bound in bounds))


@contextmanager
def when(condition: Expr) -> Iterator[None]:
    with T.If(condition), T.Then():
        yield


def repeat_while(condition: Expr) -> Any:
    return T.While(condition)


def sweep(size: int, step: int) -> Iterator[tuple[Expr, int]]:
    """Cover `size` elements: yields `(start, step)` inside a loop, then `(start, count)` for any remainder."""
    whole, remainder = divmod(size, step)
    if whole:
        with loop(whole) as number:
            yield number * step, step
    if remainder:
        yield index(whole * step), remainder


def row_groups(start: Expr, stop: Expr, most: int) -> Iterator[tuple[Expr, int]]:
    """Cover rows in groups of `most`, then one of up to four. Yields each size inside its loop or branch.

    More than four left over take a whole group, which runs past `stop`. So buffers must have a multiple of `most` rows.
    """
    exact = min(most - 1, 4)
    groups = let(tirx.truncdiv(stop - start + (most - 1 - exact), most))
    with loop(groups) as number:
        yield let(start + number * most), most
    rest = let(start + groups * most)
    for count in range(1, exact + 1):
        with when(stop - rest == count):
            yield rest, count
