"""A weight: its tensors, with the encoding and the layout that say how to read them."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional

from infopt.ir.weights.encodings import Encoding, FloatEncoding, IntegerEncoding
from infopt.ir.weights.layouts import ByteRows, InputMajor, Layout, RowMajor, Tiled
from infopt.ir.weights.packing import STRIP, TILE, round_up
from infopt.support.hashing import content_key


class WeightName(str):
    """A node attribute that stands for the entry of `Program.weights` with this name."""


@dataclass(frozen=True, eq=False)
class FloatWeight:
    tensor: Tensor
    """In the input-major layout, a view of the sheet."""
    layout: RowMajor | InputMajor = field(default_factory=RowMajor)
    known_digest: str = ""
    """A key that already identifies the values, so that they need not be hashed."""

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.tensor.shape)

    @property
    def dtype(self) -> str:
        return str(self.tensor.dtype).removeprefix("torch.")

    @property
    def encoding(self) -> FloatEncoding:
        return FloatEncoding(self.dtype)

    @property
    def format(self) -> str:
        return _format(self.encoding, self.layout)

    @property
    def nbytes(self) -> int:
        return self.tensor.nbytes

    @cached_property
    def digest(self) -> str:
        return self.known_digest or content_key([raw_bytes(self.tensor)])

    def dense(self) -> Tensor:
        return self.tensor.float()

    def rows(self, index: Tensor) -> Tensor:
        return self.tensor[index].float()

    def tensors(self, name: str) -> dict[str, Tensor]:
        """What an artifact stores for a weight called `name`."""
        if isinstance(self.layout, InputMajor):
            return {self.layout.sheet: self.layout.whole(self.tensor)}
        return {name: self.tensor}


@dataclass(frozen=True, eq=False)
class QuantizedWeight:
    """A matrix of integers. Its inputs are padded to whole groups, with entries of zero."""

    shape: tuple[int, int]
    codes: Tensor
    """uint8, packed by the layout. In the input-major one, these and the scales are the whole sheet's."""
    scales: Tensor
    """float16. A scale may be negative."""
    layout: Tiled | InputMajor | ByteRows = field(default_factory=Tiled)

    @classmethod
    def from_levels(
        cls, levels: Tensor, scales: Tensor, bits: int, group_size: int, offsets: Tensor | None = None
    ) -> Self:
        """Pack int8 `levels` of `[outputs, inputs]` with their `scales` and `offsets` of `[outputs, groups]`."""
        (outputs, inputs), encoding = levels.shape, IntegerEncoding(bits, group_size)
        codes = encoding.codes(functional.pad(levels, (0, -inputs % group_size)))
        return cls((outputs, inputs), *Tiled.pack(codes, scales, offsets, encoding))

    @classmethod
    def stack(cls, parts: Sequence[Self]) -> Self:
        """Join tiled matrices along their outputs. All but the last must have whole tiles."""
        shape = (sum(part.shape[0] for part in parts), parts[0].shape[1])
        return cls(shape, torch.cat([part.codes for part in parts]), torch.cat([part.scales for part in parts]))

    @property
    def encoding(self) -> IntegerEncoding:
        return self.layout.encoding(self.codes, self.scales)

    @property
    def bits(self) -> int:
        return self.encoding.bits

    @property
    def group_size(self) -> int:
        return self.encoding.group_size

    @property
    def format(self) -> str:
        return _format(self.encoding, self.layout)

    @property
    def nbytes(self) -> int:
        stored = self.codes.nbytes + self.scales.nbytes
        if isinstance(self.layout, InputMajor):
            return stored // self.layout.columns * round_up(self.shape[0], STRIP)
        return stored

    @cached_property
    def digest(self) -> str:
        return content_key([raw_bytes(self.codes), raw_bytes(self.scales)])

    def group_codes(self) -> Tensor:
        """uint8 `[outputs, groups, group_size]`."""
        return self.layout.codes(self.codes, self.shape[0]).unflatten(1, (-1, self.group_size))

    def group_scales(self) -> Tensor:
        """float32 `[outputs, groups]`."""
        return self.layout.scales(self.scales, self.shape[0]).float()

    def group_offsets(self) -> Tensor | None:
        """Like the scales."""
        return self.layout.scales(self.scales[..., TILE:], self.shape[0]).float() if self.encoding.has_offsets else None

    def dense(self) -> Tensor:
        values, offsets = self.encoding.decode(self.group_codes(), self.group_scales()), self.group_offsets()
        return (values if offsets is None else values.add_(offsets[..., None])).flatten(1)[:, : self.shape[1]]

    def select(self, index: Tensor) -> Self:
        """A tiled matrix of these rows."""
        levels, offsets = self.encoding.levels(self.group_codes()[index]).flatten(1), self.group_offsets()
        own = (self.group_scales()[index], self.bits, self.group_size, None if offsets is None else offsets[index])
        return self.from_levels(levels[:, : self.shape[1]], *own)

    def in_byte_rows(self) -> "QuantizedWeight":
        """It must have 8 bits and no offsets."""
        codes, scales = self.group_codes().flatten(1), self.group_scales().half()
        return QuantizedWeight(self.shape, codes.contiguous(), scales.contiguous(), ByteRows())

    def rows(self, index: Tensor) -> Tensor:
        if not isinstance(self.layout, Tiled):
            return self.dense()[index]
        tiles, which = torch.unique(index // TILE, return_inverse=True)
        part = QuantizedWeight((len(tiles) * TILE, self.shape[1]), self.codes[tiles], self.scales[tiles])
        return part.dense()[which * TILE + index % TILE]

    def tensors(self, name: str) -> dict[str, Tensor]:
        """What an artifact stores for a weight called `name`."""
        stem = self.layout.sheet if isinstance(self.layout, InputMajor) else name
        return {f"{stem}.codes": self.codes, f"{stem}.scales": self.scales}


Weight = FloatWeight | QuantizedWeight


def unstack(stack: Weight, count: int) -> list[Weight]:
    """Views of the equal matrices that are stacked along its outputs. Quantized ones must have whole tiles."""
    if isinstance(stack, FloatWeight):
        return [FloatWeight(part) for part in stack.tensor.chunk(count)]
    parts = zip(stack.codes.chunk(count), stack.scales.chunk(count), strict=True)
    return [QuantizedWeight((stack.shape[0] // count, stack.shape[1]), *part) for part in parts]


def raw_bytes(tensor: Tensor) -> memoryview:
    return tensor.detach().contiguous().flatten().view(torch.uint8).numpy().data


def _format(encoding: Encoding, layout: Layout) -> str:
    """Weights whose formats are equal can be read by one kernel."""
    return f"{encoding} input-major" if isinstance(layout, InputMajor) else str(encoding)
