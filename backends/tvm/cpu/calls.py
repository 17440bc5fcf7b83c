"""Calls of kernels, on tensors that have no memory yet."""

from dataclasses import dataclass
from typing import Any, Literal, Protocol

from .kernels import rowwise
from .kernels.dsl import Array, Columns
from .kernels.isa import Isa

Count = Literal["threads", "tokens", "rows", "spans", "k"]
"""The integers that a step passes in."""


@dataclass(frozen=True, eq=False)
class Tensor:
    """Stored under a name in the artifact, or else scratch. Scratch that is `pinned` is never shared."""

    shape: tuple[int, ...]
    dtype: str = "float32"
    stored: str | None = None
    pinned: bool = False

    @property
    def array(self) -> Array:
        return Array(self.shape if self.stored else (None, *self.shape[1:]), self.dtype)


@dataclass(frozen=True)
class Value:
    """Columns of a tensor that has a row for each of the step's tokens, or for each wanted one."""

    tensor: Tensor
    count: Count
    start: int = 0

    @property
    def columns(self) -> Columns:
        return Columns(self.tensor.shape[1], self.start)


@dataclass(frozen=True)
class Cache:
    """An index into the VM function's `caches`."""

    index: int


class Kernel(Protocol):
    def build(self, isa: Isa) -> Any: ...


@dataclass(frozen=True)
class Call:
    kernel: Kernel
    arguments: tuple[Count | int | Tensor | Cache, ...]


@dataclass(frozen=True)
class RowCall:
    """An op that has yet to be fused with its neighbours. Its result is the first operand."""

    op: rowwise.RowOp
    count: Count
    operands: tuple[Value | Tensor, ...]
