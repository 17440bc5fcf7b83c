"""Kernel calls on tensors that have no memory yet: what `selection` makes and `lower` takes."""

from dataclasses import dataclass
from typing import Self

from infopt.runtime.executor import MAX_STEP_TOKENS

from .kernels.dsl import Kernel
from .kernels.formats import Output
from .kernels.rowwise import RowOp
from .plan import CHUNK, Address, Count, Grid


@dataclass(frozen=True, eq=False)
class Tensor:
    """Scratch of so many bytes, unless it has an address already."""

    size: int = 0
    address: Address | None = None
    width: int = 0
    """Of a row, if row ops can read it."""
    dtype: str = "float32"
    is_vector: bool = False
    kind: str = ""
    """Scratch is used again only for the same kind. So what is never written stays zero, such as a row's padding."""

    @classmethod
    def rows(cls, width: int) -> Self:
        return cls(4 * MAX_STEP_TOKENS * width, width=width)

    @classmethod
    def halves(cls, runs: int, size: int) -> Self:
        return cls(2 * MAX_STEP_TOKENS * runs * -(-size // CHUNK) * CHUNK, kind=f"rows of {size} float16")


@dataclass(frozen=True)
class Value:
    """Columns of a tensor that has a row for each of the step's tokens, or for each wanted one."""

    tensor: Tensor
    count: Count
    width: int
    start: int = 0
    output: Output = Output()  # noqa: RUF009
    """How it is stored. Only tensor cores read float16."""


Argument = int | Count | Tensor | Value
"""A value stands for the address of its first column."""


@dataclass(frozen=True)
class Call:
    kernel: Kernel
    grid: Grid
    arguments: tuple[Argument, ...]


@dataclass(frozen=True)
class RowCall:
    """An op that has yet to be fused with its neighbours."""

    op: RowOp
    count: Count
    result: Tensor | None
    operands: tuple[Value | Tensor, ...]


def tensors(call: Call | RowCall) -> list[Tensor]:
    arguments = call.arguments if isinstance(call, Call) else (call.result, *call.operands)
    return [x.tensor if isinstance(x, Value) else x for x in arguments if isinstance(x, Value | Tensor)]
