"""What a weight's stored numbers mean, in whatever order they are stored."""

from dataclasses import dataclass

import torch
from torch import Tensor

from infopt.ir.weights.packing import BLOCK


@dataclass(frozen=True)
class FloatEncoding:
    """Floats of the checkpoint's type. Arithmetic widens them to float32, which is exact."""

    dtype: str

    @property
    def bits(self) -> int:
        return 8 * getattr(torch, self.dtype).itemsize

    @property
    def bytes_per_weight(self) -> float:
        return self.bits / 8

    def __str__(self) -> str:
        return self.dtype


@dataclass(frozen=True)
class IntegerEncoding:
    """An entry is `(code - zero_point) * scale`. Each `group_size` inputs of a row share one float16 scale."""

    bits: int
    group_size: int
    """Whole blocks, or half of one."""
    has_offsets: bool = False
    """Then a group also has a float16 offset, which is added to its entries."""

    @property
    def is_plain(self) -> bool:
        """Whether passes write it, and so every backend reads it. The others come from quantized sources."""
        return self.group_size >= BLOCK and not self.has_offsets

    @property
    def groups_per_block(self) -> int:
        return max(BLOCK // self.group_size, 1)

    @property
    def zero_point(self) -> int:
        return 2 ** (self.bits - 1)

    @property
    def bytes_per_weight(self) -> float:
        return self.bits / 8 + 2 * (1 + self.has_offsets) / self.group_size

    def codes(self, levels: Tensor) -> Tensor:
        """The uint8 codes of int8 `levels`."""
        return levels.view(torch.uint8) + self.zero_point

    def levels(self, codes: Tensor) -> Tensor:
        """The inverse of `codes`."""
        return (codes - self.zero_point).view(torch.int8)

    def decode(self, codes: Tensor, scales: Tensor) -> Tensor:
        """The float32 values of `codes` of `[..., group_size]`, which have one of `scales` for each group."""
        return self.levels(codes).float().mul_(scales[..., None])

    def __str__(self) -> str:
        return f"int{self.bits}/{self.group_size}" + "+offsets" * self.has_offsets


Encoding = FloatEncoding | IntegerEncoding
