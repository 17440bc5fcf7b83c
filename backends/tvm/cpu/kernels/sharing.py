"""Spreads a loop over the threads.

Each thread starts on a contiguous range, which keeps its reads in one stream, and then helps its neighbours with
theirs. Cores are rarely equally fast (efficiency cores, shared hosts), and with fixed ranges all wait for the slowest.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from tvm import tirx
from tvm.tirx.script import builder as T

from ..plan import MAX_THREADS
from .dsl import Expr, Register, index, let, load, loop, repeat_while, scratch, store, when

_RANGES_VISITED = 4
_LINE = 8
"""Counters to a cache line. Each range has a line to itself."""

# TIR has no atomic operations on the CPU, so this one is linked in, and inlined.
_CLAIM = """
define linkonce_odr i64 @infopt_claim(ptr %counter, i64 %count) {
  %before = atomicrmw add ptr %counter, i64 %count monotonic
  ret i64 %before
}
"""


@contextmanager
def shared_loop(count: Expr | int, threads: Expr, at_once: int = 1) -> Iterator[Expr]:
    """A loop whose iterations may run on any thread. A thread claims so many `at_once`, since a claim stalls it."""
    count, upcoming = let(index(count)), scratch(MAX_THREADS, _LINE, element="int64")
    with loop(threads) as owner:
        store(upcoming, owner, 0, value=tirx.truncdiv(count * owner, threads))
    with T.attr(0, "pragma_import_llvm", _CLAIM), T.parallel(index(0), threads) as thread:
        with loop(tirx.min(threads, _RANGES_VISITED)) as visit:
            owner = let(tirx.truncmod(thread + visit, threads))
            end = let(tirx.truncdiv(count * (owner + 1), threads))
            claim = tirx.call_extern("int64", "infopt_claim", tirx.address_of(load(upcoming, owner, 0)), index(at_once))
            claimed = Register(claim)
            with repeat_while(claimed.value < end):
                with loop(let(claimed.value), let(tirx.min(claimed.value + at_once, end))) as iteration:
                    yield iteration
                claimed.value = claim


def small_or_shared(count: Expr | int, threads: Expr, is_small: Expr) -> Iterator[Expr]:
    """Yields twice: in a plain loop for work too small to be worth waking the threads, and in a shared loop."""
    with when(is_small):
        with loop(count) as iteration:
            yield iteration
    with when(tirx.Not(is_small)):
        with shared_loop(count, threads) as iteration:
            yield iteration
