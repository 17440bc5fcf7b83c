"""One kernel for a run of row ops, which is all that lies between two matmuls.

A value that is read once is never stored: its reader computes it. One that is read more often goes through shared
memory, behind a barrier. A kernel with a barrier has one block for each token, and any other spreads a token over many.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

from tvm import tirx

from . import dsl
from .dsl import WARP, Expr, Memory, let, loop, when

_BATCH = 8
"""The columns that a thread loads before it stores any, so that it waits for memory once."""

Reader = Callable[[Expr | int], Expr]
"""Gives a token's value at a column."""


@dataclass(frozen=True)
class Team:
    """The threads that share one token's row."""

    threads: int
    blocks: int

    def columns(self, width: int, read: Reader) -> Iterator[tuple[Expr, Expr]]:
        """Yields this thread's columns, with their values. A warp reads 32 neighbouring ones together."""
        stride = self.threads * self.blocks
        batch, first = min(-(-width // stride), _BATCH), let(dsl.block(1) % self.blocks * self.threads + dsl.thread())
        is_exact = width % (batch * stride) == 0
        with loop(0, width, batch * stride, unroll=False) as start:
            values = dsl.local(batch)
            with dsl.unrolled(batch) as number:
                column = start + number * stride + first
                values[number] = read(let(column if is_exact else tirx.min(column, width - 1)))
            with dsl.unrolled(batch) as number:
                column = let(start + number * stride + first)
                with dsl.checked(column < width, is_exact):
                    yield column, values[number]


@dataclass(frozen=True)
class RowOp(ABC):
    """Its operands are a `Reader` for each value, and an address for each other tensor."""

    width: int
    """Of the row that it works through."""
    rereads: ClassVar[bool] = False
    """Whether it reads each column of its operands many times."""

    @abstractmethod
    def run(self, team: Team, write: Callable[[Expr, Expr], None], *operands: Any) -> None: ...


class Map(RowOp):
    """Computes any one column of its result."""

    needs_whole_warp: ClassVar[bool] = False
    """Then it must be read as `Team.columns` reads."""

    @abstractmethod
    def at(self, column: Expr, *operands: Any) -> Expr: ...

    def run(self, team: Team, write: Callable[[Expr, Expr], None], *operands: Any) -> None:
        for column, value in team.columns(self.width, lambda column: self.at(column, *operands)):
            write(column, value)


class Sink(RowOp):
    """Stores its first operand somewhere, and has no result."""

    @abstractmethod
    def store(self, token: Expr, column: Expr, value: Expr, *operands: Any) -> None: ...

    def run(self, team: Team, write: Callable[[Expr, Expr], None], *operands: Any) -> None:
        for column, value in team.columns(self.width, operands[0]):
            self.store(dsl.block(0), column, value, *operands[1:])


@dataclass(frozen=True)
class Reduce(RowOp):
    """Combines each run of `size` columns into one."""

    size: int
    combine: dsl.Combine
    term: Callable[[Expr], Expr] = let

    def run(self, team: Team, write: Callable[[Expr, Expr], None], *operands: Any) -> None:
        (x,) = operands
        if self.size == self.width:
            total = dsl.Register(0.0)
            for _, value in team.columns(self.width, x):
                total.value = self.combine(total.value, self.term(value))
            whole = dsl.block_reduce(self.combine, total.value, team.threads)
            with when(dsl.thread() == 0):
                write(dsl.constant(0), whole)
            return
        with loop(dsl.warp(), self.width // self.size, team.threads // WARP) as run:
            total = dsl.Register(0.0)
            with loop(dsl.lane(), self.size, WARP) as column:
                total.value = self.combine(total.value, self.term(let(x(let(run * self.size + column)))))
            whole = dsl.warp_reduce(self.combine, total.value)
            with when(dsl.lane() == 0):
                write(run, whole)


@dataclass(frozen=True)
class Slot:
    """A tensor of the kernel's. It may be an argument, lie in shared memory, be both, or be computed by its reader."""

    width: int
    dtype: str = "float32"
    is_vector: bool = False
    """Then all tokens have the same row."""
    is_argument: bool = True
    is_shared: bool = False


@dataclass(frozen=True)
class Operand:
    slot: int
    start: int | None
    """The value's first column. None stands for the tensor's address."""


@dataclass(frozen=True)
class Step:
    op: RowOp
    result: int | None
    operands: tuple[Operand, ...]


@dataclass(frozen=True)
class RowKernel:
    """Its grid is tokens by `team.blocks`, and its arguments are those of the slots."""

    slots: tuple[Slot, ...]
    steps: tuple[Step, ...]
    team: Team

    @property
    def threads(self) -> int:
        return self.team.threads

    def body(self, *arguments: Expr) -> None:
        passed = (number for number, slot in enumerate(self.slots) if slot.is_argument)
        rows = _Rows(self.slots, dict(zip(passed, arguments, strict=True)))
        dsl.start_next_kernel()
        with when(dsl.block(0) + dsl.block(1) == 0):
            for number, address in rows.addresses.items():
                if self.slots[number].is_vector:
                    dsl.prefetch(address, 4 * self.slots[number].width, dsl.thread(), self.threads)
        dsl.wait_for_inputs()
        for step in self.steps:
            rows.run(step, self.team)


class _Rows:
    """One token's row of each slot, while a kernel is being built."""

    def __init__(self, slots: tuple[Slot, ...], addresses: dict[int, Expr]) -> None:
        self.slots, self.addresses = slots, addresses
        self.copies: dict[int, list[Memory]] = {number: [] for number in range(len(slots))}
        for number, slot in enumerate(slots):
            if slot.is_shared:
                self.copies[number].append(dsl.shared(slot.width))
            if slot.is_argument and slot.width:
                offset = 0 if slot.is_vector else dsl.wide(dsl.block(0)) * (4 * slot.width)
                self.copies[number].append(dsl.memory_at(addresses[number] + offset, slot.dtype))
        self.computed: dict[int, Step] = {}
        self.unsettled: set[int] = set()
        """Written since the last barrier."""

    def run(self, step: Step, team: Team) -> None:
        if step.result is not None and not self.copies[step.result]:
            self.computed[step.result] = step
            return
        if self.unsettled.intersection(self._sources(step)):
            dsl.barrier()
            self.unsettled.clear()
        step.op.run(
            team,
            partial(_write, [] if step.result is None else self.copies[step.result]),
            *map(self._operand, step.operands),
        )
        if step.result is not None:
            self.unsettled.add(step.result)

    def _sources(self, step: Step) -> Iterator[int]:
        for slot in (operand.slot for operand in step.operands):
            yield from self._sources(self.computed[slot]) if slot in self.computed else [slot]

    def _operand(self, operand: Operand) -> Reader | Expr:
        slot, start = operand.slot, operand.start
        return self.addresses[slot] if start is None else lambda column: self._read(slot, column + start)

    def _read(self, slot: int, column: Expr | int) -> Expr:
        column = let(dsl.constant(column))
        if step := self.computed.get(slot):
            assert isinstance(step.op, Map)
            return let(step.op.at(column, *map(self._operand, step.operands)))
        return let(dsl.cast(self.copies[slot][0][column], "float32"))


def _write(copies: list[Memory], column: Expr, value: Expr) -> None:
    for copy in copies:
        copy[column] = value
