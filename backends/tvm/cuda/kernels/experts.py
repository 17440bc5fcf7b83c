"""Routed experts. A step's choices are grouped by expert, so that a matmul reads each expert once."""

from dataclasses import dataclass

from . import dsl
from .dsl import Expr, let, loop, when
from .matmul import Batch

BATCH_HEADER = 2
"""A batch's record has its expert and its size, and then its choices' numbers."""


@dataclass(frozen=True)
class GroupChoices:
    """One block, which fills a record for each of the matmuls' `batches`. Those left over have a size of 0."""

    experts: int
    k: int
    stride: int
    """Of the rows of choices."""
    most: int
    """Choices in a batch."""
    threads = 256

    def body(self, tokens: Expr, batches: Expr, choices: Expr, records: Expr) -> None:
        chosen, table = dsl.memory_at(choices), dsl.memory_at(records, "int32", BATCH_HEADER + self.most)
        used = dsl.shared(1, element="int32")
        dsl.start_next_kernel()
        dsl.wait_for_inputs()
        with when(dsl.thread() == 0):
            used[0] = 0
        for batch in dsl.strided(dsl.integer(batches), self.threads):
            table[batch, 1] = 0
        dsl.barrier()
        for number in dsl.strided(self.experts + 1, self.threads):
            expert, own, size = let(number - 1), dsl.Register(0), dsl.Register(self.most)
            with loop(dsl.integer(tokens) * self.k) as choice:
                with when(dsl.integer(chosen[choice // self.k * self.stride + choice % self.k]) == expert):
                    with when(size.value == self.most):
                        own.value, size.value = dsl.increment(used.pointer(0)), 0
                        table[own.value, 0] = expert
                    table[own.value, BATCH_HEADER + size.value] = choice
                    size.value += 1
                    table[own.value, 1] = size.value


@dataclass(frozen=True)
class Routed:
    """The batches are the records of `GroupChoices`, whose address takes the place of the count of rows."""

    rows_per_input: int
    """1 if each choice has an input of its own, and otherwise a token's number of choices."""

    def batch(self, records: Expr, most: int) -> Batch:
        table, own = dsl.memory_at(records, "int32", BATCH_HEADER + most), dsl.block(0)
        dsl.wait_for_inputs()
        expert, size = let(table[own, 0]), let(table[own, 1])
        return Batch(expert, size, lambda row: table[own, BATCH_HEADER + row], self.rows_per_input)
