"""The constructs that the CUDA kernels are written in. A kernel's body is what one thread does.

Python runs while a kernel is being built, so a Python `for` is unrolled and a `with loop(...)` is a real loop. Every
argument is an int64: an address or a number. Other integers are int32, and a pair of float16 is one of those.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from tvm import tirx
from tvm.script.ir_builder import IRBuilder
from tvm.tirx.script import builder as T

from ...cpu.kernels.dsl import Expr, bitcast, buffer_over, cast, dtype, let, when

__all__ = ["Expr", "bitcast", "cast", "let", "when"]

WARP = 32
_UNKNOWN_LENGTH = 2**31 - 1


class Kernel(Protocol):
    @property
    def threads(self) -> int:
        """In a block."""

    @property
    def body(self) -> Callable[..., None]: ...


def prim_func(kernel: Kernel, arguments: int) -> tirx.PrimFunc:
    with IRBuilder() as builder, T.prim_func(s_tir=True):
        given = [T.arg(f"argument{number}", tirx.Var("", "int64")) for number in range(arguments)]
        with T.launch_thread("threadIdx.x", kernel.threads):
            kernel.body(*given)
    return builder.get()


def call(result: str, name: str, *operands: Expr | float) -> Expr:
    """A function of `intrinsics.cuh` or of CUDA's math library."""
    return let(tirx.call_extern(result, name, *operands))


def _do(name: str, *operands: Expr | int) -> None:
    T.evaluate(tirx.call_extern("void", name, *operands))


# Values


def constant(value: Expr | float) -> Expr:
    if isinstance(value, int | float):
        return tirx.const(value, "int32" if isinstance(value, int) else "float32")
    return value


def integer(value: Expr | int) -> Expr:
    return let(cast(constant(value), "int32"))


def wide(value: Expr | int) -> Expr:
    """For what may count bytes past 2**31."""
    return tirx.const(value, "int64") if isinstance(value, int) else cast(value, "int64")


def select(condition: Expr, chosen: Expr | float, otherwise: Expr | float) -> Expr:
    """Both sides may be computed."""
    return tirx.Select(condition, constant(chosen), constant(otherwise))


def guarded(condition: Expr, chosen: Expr, otherwise: Expr | float) -> Expr:
    """For a load that is valid only under the condition."""
    return let(tirx.if_then_else(condition, chosen, constant(otherwise)))


def ceil_div(value: Expr | int, size: Expr | int) -> Expr:
    return (value + size - 1) // size


def exp2(x: Expr) -> Expr:
    return call("float32", "power_of_two", x)


def sine(angle: Expr, quarter_turns: Expr) -> Expr:
    """Of the angle after so many more quarter turns. It is exact for large angles too."""
    return call("float32", "sine", angle, quarter_turns)


# Pairs of float16


def halves_of(value: float) -> int:
    """The pair that has this constant twice."""
    return int(np.full(2, value, np.float16).view(np.int32)[0])


def pack_halves(low: Expr, high: Expr | float = 0.0) -> Expr:
    return call("int32", "pack_halves", low, constant(high))


def low_half(pair: Expr) -> Expr:
    return call("float32", "low_half", cast(pair, "int32"))


def subtract_halves(a: Expr, b: Expr | int) -> Expr:
    return call("int32", "subtract_halves", a, b)


def fma_halves(a: Expr, b: Expr, c: Expr | int) -> Expr:
    return call("int32", "fma_halves", a, b, c)


def permute_bytes(low: Expr, high: Expr | int, selector: int) -> Expr:
    """Each hexadecimal digit of the `selector` names one of the two words' eight bytes."""
    return call("int32", "permute_bytes", low, high, selector)


def masked_or(value: Expr, mask: int, rest: Expr | int) -> Expr:
    """`value & mask | rest`, in one instruction."""
    return call("int32", "masked_or", value, mask, rest)


def mma(sums: Expr, a: Sequence[Expr], b: Sequence[Expr]) -> None:
    """A warp adds `a @ b` to its 16 by 8 `sums`, a pointer to four floats, on tensor cores.

    Lane `4 * g + t` holds pairs `t` and `t + 4` of the 16 terms. In `a` those are of rows `g` and `g + 8`, in the order
    (g, t), (g + 8, t), (g, t + 4), (g + 8, t + 4). In `b` they are of column `g`. Its sums are those of columns `2t`
    and `2t + 1`, in row `g` and then in row `g + 8`.
    """
    _do("mma", sums, *a, *b)


# Memory


@dataclass(frozen=True)
class Memory:
    """An array that is indexed like NumPy's, by all of its axes."""

    buffer: Any
    inner: tuple[int, ...]
    """The extents after the first."""

    def _flat(self, at: Any) -> Expr:
        flat, *rest = at if isinstance(at, tuple) else (at,)
        for extent, index in zip(self.inner, rest, strict=True):
            flat = flat * extent + (int(index) if isinstance(index, int) else index)
        return constant(int(flat) if isinstance(flat, int) else flat)

    def __getitem__(self, at: Any) -> Expr:
        return tirx.BufferLoad(self.buffer, [self._flat(at)])

    def __setitem__(self, at: Any, value: Expr | float) -> None:
        T.buffer_store(self.buffer, cast(constant(value), dtype(self[at])), [self._flat(at)])

    def pointer(self, *at: Expr | int) -> Expr:
        return tirx.address_of(self[at])


def memory_at(address: Expr, element: str = "float32", *inner: int) -> Memory:
    return Memory(buffer_over(tirx.call_extern("handle", "pointer", address), [_UNKNOWN_LENGTH], element), inner)


def shared(*shape: int, element: str = "float32") -> Memory:
    return Memory(T.alloc_buffer([int(np.prod(shape))], element, scope="shared", layout=None), shape[1:])


def local(*shape: int, element: str = "float32", zeroed: bool = False) -> Memory:
    """It is kept in registers, unless an index is known only at run time."""
    buffer = T.alloc_buffer([size := int(np.prod(shape))], element, scope="local", layout=None)
    if zeroed:
        with unrolled(size) as index:
            Memory(buffer, ())[index] = 0
    return Memory(buffer, shape[1:])


class Register:
    """A variable that can be assigned, for what a loop carries."""

    def __init__(self, initial: Expr | float) -> None:
        self._memory = local(1, element=dtype(constant(initial)))
        self.value = initial

    @property
    def value(self) -> Expr:
        return self._memory[0]

    @value.setter
    def value(self, value: Expr | float) -> None:
        self._memory[0] = value


def load_words(registers: Expr, address: Expr, count: int) -> None:
    """One, two or four aligned words, in one instruction."""
    _do("load_words", registers, address, count)


def stream_words(registers: Expr, address: Expr, count: int) -> None:
    """The same for words that no kernel writes. They are read once, so they do not take up the L1 cache."""
    _do("stream_words", registers, address, count)


def issue_loads() -> None:
    """For a whole warp. To save registers, the compiler would move earlier loads down to where they are waited for."""
    _do("issue_loads")


def prefetch(address: Expr, size: Expr | int, member: Expr, members: int) -> None:
    """So many threads together start reading bytes into the L2 cache, from an address that is a multiple of 16."""
    _do("prefetch", address, size, member, members)


def increment(counter: Expr) -> Expr:
    """Atomically. It gives the count before."""
    return call("int32", "increment", counter)


# Threads


def thread() -> Expr:
    return call("int32", "thread_index")


def lane() -> Expr:
    return let(thread() % WARP)


def warp() -> Expr:
    return let(thread() // WARP)


def block(axis: int) -> Expr:
    return call("int32", "block_index", axis)


def blocks(axis: int) -> Expr:
    return call("int32", "block_count", axis)


def barrier() -> None:
    _do("barrier")


def start_next_kernel() -> None:
    """Once all blocks have come here, the next kernel may start, and run as far as its `wait_for_inputs`."""
    _do("start_next_kernel")


def wait_for_inputs() -> None:
    """Until all earlier kernels have ended. Before this, a kernel reads only weights and the step's tables."""
    _do("wait_for_inputs")


def arrives_last(counter: Expr, count: Expr) -> Expr:
    """True in the last of `count` blocks to come here, which then sees what all wrote. The counter is 0 again after."""
    return call("int32", "arrives_last", counter, count) > 0


def warp_any(condition: Expr) -> Expr:
    return call("int32", "warp_any", select(condition, 1, 0)) > 0


def shuffle_xor(value: Expr, lanes: int) -> Expr:
    return let(bitcast(call("int32", "shuffle_xor", bitcast(let(value), "int32"), lanes), dtype(value)))


Combine = Callable[[Expr, Expr], Expr]


def warp_reduce(combine: Combine, value: Expr, lanes: int = WARP) -> Expr:
    """Over each run of so many lanes, all of which get the result."""
    value = let(value)
    while lanes := lanes // 2:
        value = let(combine(value, shuffle_xor(value, lanes)))
    return value


def block_reduce(combine: Combine, value: Expr, threads: int) -> Expr:
    """For a power of two of threads, all of which get the result."""
    warps = threads // WARP
    partial, value = shared(warps, element=dtype(value)), warp_reduce(combine, value)
    barrier()  # In a loop, the last round's results may still be being read.
    with when(lane() == 0):
        partial[warp()] = value
    barrier()
    return warp_reduce(combine, partial[lane() % warps], warps)


# Control


def loop(start: Expr | int, stop: Expr | int | None = None, step: Expr | int = 1, unroll: bool = True) -> Any:
    """With `unroll`, the compiler decides whether to."""
    bounds = (0, start) if stop is None else (start, stop)
    return T.serial(*map(constant, bounds), step=constant(step), annotations={} if unroll else {"disable_unroll": True})


def unrolled(count: int) -> Any:
    """Like a Python `for`, but the compiler unrolls it, so the source stays short."""
    return T.unroll(0, count)


def checked(condition: Expr, is_sure: bool) -> Any:
    """`when`, for a condition that may be known to hold while the kernel is being built."""
    return nullcontext() if is_sure else when(condition)


def strided(size: Expr | int, threads: int) -> Iterator[Expr]:
    """Shares out `size` items among a block's threads. Yields this thread's, inside a loop."""
    with loop(0, size, threads) as start, when((item := let(start + thread())) < size):
        yield item
