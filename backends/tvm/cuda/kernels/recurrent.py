"""Recurrent layers. A thread takes its part of a state through all the updates that `...updates` lists for a span."""

import itertools
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from tvm import tirx

from ...updates import COPIES, Spans, Updates
from . import dsl, functions
from .dsl import WARP, Expr, Memory, guarded, let, loop, select, when, wide

_THREADS = 128


class Cell(Protocol):
    @property
    def lanes(self) -> int:
        """The threads that share one column of the result."""

    @property
    def size(self) -> int:
        """The floats of state for one column."""

    def update(self, column: Expr, state: list[Expr], *inputs: Memory) -> tuple[list[Expr], Expr]:
        """The thread's new state, and the column's result. `inputs` has the token's operands, then the weights."""


@dataclass(frozen=True)
class Recurrent:
    """Its grid is spans by groups of columns."""

    cell: Cell
    width: int
    operands: tuple[tuple[int, int], ...]
    """Each one's stride and width."""
    threads = _THREADS

    @property
    def blocks(self) -> int:
        return -(-self.width * self.cell.lanes // _THREADS)

    def body(self, spans: Expr, updates: Expr, state_at: Expr, log_at: Expr, result: Expr, *tensors: Expr) -> None:
        """`tensors` has the operands and then the weights. `state_at` and `log_at` are this layer's offsets."""
        lanes, size, own = self.cell.lanes, self.cell.size, let(dsl.block(1) * _THREADS + dsl.thread())
        column, lane, registers = let(own // lanes), let(own % lanes), range(-(-size // lanes))
        span, table = dsl.memory_at(spans, "int64", len(Spans)), dsl.memory_at(updates, "int64", len(Updates))
        first, stop = (dsl.integer(span[dsl.block(0), field]) for field in (Spans.FIRST, Spans.STOP))
        stored = dsl.memory_at(span[dsl.block(0), Spans.STATE] + 4 * state_at, "float32", size)
        weights = [dsl.memory_at(address) for address in tensors[len(self.operands) :]]
        is_held = [let(tirx.all(column < self.width, number * lanes + lane < size)) for number in registers]
        copies = dsl.local(1 + COPIES, len(registers))  # The first is the state itself.
        dsl.start_next_kernel()
        dsl.wait_for_inputs()
        for number in registers:
            copies[0, number] = guarded(is_held[number], stored[column, number * lanes + lane], 0.0)
        with loop(first, stop, unroll=False) as update:
            token, old, new = (dsl.integer(table[update, x]) for x in (Updates.TOKEN, Updates.OLD, Updates.NEW))
            inputs = self._inputs(tensors, token, let(table[update, Updates.LOG]), log_at, own)
            state = [let(copies[old + 1, number]) for number in registers]
            state, value = self.cell.update(let(tirx.min(column, self.width - 1)), state, *inputs, *weights)
            for number in registers:
                copies[new + 1, number] = state[number]
            with when(tirx.all(token >= 0, lane == 0, column < self.width)):
                dsl.memory_at(result)[token * self.width + column] = value
        for number in registers:
            with when(is_held[number]):
                stored[column, number * lanes + lane] = copies[0, number]

    def _inputs(self, tensors: Sequence[Expr], token: Expr, log: Expr, log_at: Expr, own: Expr) -> list[Memory]:
        """An update's operands, from the step or from the log. Those of a draft are written to the log."""
        offsets, found = itertools.accumulate((width for _, width in self.operands), initial=0), []
        for address, (stride, width), offset in zip(tensors, self.operands, offsets, strict=False):
            in_log = let(log + 4 * (log_at + offset))
            found.append(dsl.memory_at(select(token < 0, in_log, address + wide(4 * token * stride))))
            with when(tirx.all(token >= 0, log > 0)), loop(own, width, self.blocks * _THREADS) as column:
                dsl.memory_at(in_log)[column] = found[-1][column]
        return found


@dataclass(frozen=True)
class Convolution:
    """The state is the column's latest inputs, the oldest first."""

    size: int
    width: int
    lanes = 1

    def update(self, column: Expr, state: list[Expr], *inputs: Memory) -> tuple[list[Expr], Expr]:
        x, taps = inputs
        window = [*state, let(x[column])]
        return window[1:], let(sum(taps[age * self.width + column] * value for age, value in enumerate(window)))


@dataclass(frozen=True)
class LinearAttention:
    """A column is one of a head's values. Its state has a float for each of the key's columns."""

    size: int
    value_size: int
    group: int
    """The heads that share a key."""
    decays: int
    """For each head."""
    lanes = WARP // 2

    def update(self, column: Expr, state: list[Expr], *inputs: Memory) -> tuple[list[Expr], Expr]:
        (query, key, value, decay, *beta), head = inputs, let(column // self.value_size)
        rows = [let(number * self.lanes + dsl.thread() % self.lanes) for number in range(len(state))]
        queries, keys = (
            [guarded(row < self.size, x[head // self.group * self.size + row], 0.0) for row in rows]
            for x in (query, key)
        )

        def dot(vector: list[Expr], state: list[Expr]) -> Expr:
            return dsl.warp_reduce(operator.add, sum(map(operator.mul, vector, state)), self.lanes)

        factors = (functions.exp(decay[head * self.decays + tirx.min(row, self.decays - 1)]) for row in rows)
        state = [let(old * factor) for old, factor in zip(state, factors, strict=True)]
        written = let(beta[0][head] * (value[column] - dot(keys, state)) if beta else value[column])
        state = [let(old + own * written) for old, own in zip(state, keys, strict=True)]
        return state, dot(queries, state)
