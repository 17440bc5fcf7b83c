"""Weights and their formats. Passes change formats, and backends choose kernels by them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional

from infopt.ir import packing
from infopt.ir.packing import TILE


class WeightName(str):
    """A node attribute that stands for the entry of `Program.weights` with this name."""


@dataclass(frozen=True, eq=False)
class FloatWeight:
    """A tensor in the type that its checkpoint stores. Arithmetic widens it to float32, which is exact."""

    tensor: Tensor

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.tensor.shape)

    @property
    def dtype(self) -> str:
        return str(self.tensor.dtype).removeprefix("torch.")

    @property
    def format(self) -> str:
        return self.dtype

    @property
    def nbytes(self) -> int:
        return self.tensor.nbytes

    def dense(self) -> Tensor:
        return self.tensor.float()

    def rows(self, index: Tensor) -> Tensor:
        return self.tensor[index].float()

    def tensors(self, name: str) -> dict[str, Tensor]:
        """What an artifact stores for a weight called `name`."""
        return {name: self.tensor}


@dataclass(frozen=True, eq=False)
class QuantizedWeight:
    """A matrix whose entries are `(code - 2 ** (bits - 1)) * scale`, with one scale for each group of a row's inputs.

    Outputs are padded to whole tiles and inputs to whole groups, with entries of zero.
    """

    shape: tuple[int, int]
    codes: Tensor
    """uint8 `[tiles, blocks, bits, 64]`, in the layout of `infopt.ir.packing`."""
    scales: Tensor
    """float16 `[tiles, groups, 16]`. A scale may be negative."""

    @classmethod
    def from_levels(cls, levels: Tensor, scales: Tensor, bits: int, group_size: int) -> Self:
        """Pack int8 `levels` of `[outputs, inputs]` with their `scales` of `[outputs, groups]`."""
        outputs, inputs = levels.shape
        spare_outputs = -outputs % TILE
        padded = functional.pad(levels, (0, -inputs % group_size, 0, spare_outputs))
        tiled = functional.pad(scales.half(), (0, 0, 0, spare_outputs)).unflatten(0, (-1, TILE))
        codes = packing.pack(padded.view(torch.uint8) + 2 ** (bits - 1), bits)
        return cls((outputs, inputs), codes, tiled.transpose(1, 2).contiguous())

    @classmethod
    def stack(cls, parts: Sequence[Self]) -> Self:
        """Join matrices along their outputs. All but the last must have whole tiles."""
        shape = (sum(part.shape[0] for part in parts), parts[0].shape[1])
        return cls(shape, torch.cat([part.codes for part in parts]), torch.cat([part.scales for part in parts]))

    @property
    def bits(self) -> int:
        return self.codes.shape[2]

    @property
    def group_size(self) -> int:
        return self.codes.shape[1] * packing.BLOCK // self.scales.shape[1]

    @property
    def format(self) -> str:
        return f"int{self.bits}/{self.group_size}"

    @property
    def nbytes(self) -> int:
        return self.codes.nbytes + self.scales.nbytes

    def group_codes(self) -> Tensor:
        """uint8 `[outputs, groups, group_size]`."""
        return packing.unpack(self.codes).unflatten(1, (-1, self.group_size))[: self.shape[0]]

    def group_scales(self) -> Tensor:
        """float32 `[outputs, groups]`."""
        return self.scales.transpose(1, 2).flatten(0, 1).float()[: self.shape[0]]

    def dense(self) -> Tensor:
        levels = self.group_codes().float().sub_(2 ** (self.bits - 1))
        return levels.mul_(self.group_scales()[..., None]).flatten(1)[:, : self.shape[1]]

    def rows(self, index: Tensor) -> Tensor:
        tiles, which = torch.unique(index // TILE, return_inverse=True)
        part = QuantizedWeight((len(tiles) * TILE, self.shape[1]), self.codes[tiles], self.scales[tiles])
        return part.dense()[which * TILE + index % TILE]

    def tensors(self, name: str) -> dict[str, Tensor]:
        """What an artifact stores for a weight called `name`."""
        return {f"{name}.codes": self.codes, f"{name}.scales": self.scales}


Weight = FloatWeight | QuantizedWeight


def raw_bytes(tensor: Tensor) -> memoryview:
    return tensor.detach().contiguous().flatten().view(torch.uint8).numpy().data
