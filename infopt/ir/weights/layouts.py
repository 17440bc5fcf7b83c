"""The orders in which kernels want a matrix stored. A layout moves numbers and does not know what they mean.

Before and after a layout, codes are uint8 `[outputs, inputs]` and scales are float16 `[outputs, groups]`, with the
inputs padded to whole groups.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from infopt.ir.weights import packing
from infopt.ir.weights.encodings import IntegerEncoding
from infopt.ir.weights.packing import BLOCK, LINE, OCTET, STRIP, TILE, round_up

Shape = tuple[int, ...]


@dataclass(frozen=True)
class RowMajor:
    """Floats, as a checkpoint stores them."""


@dataclass(frozen=True)
class Tiled:
    """Integers in tiles of 16 outputs, packed for dot-product instructions as `packing` describes.

    The offsets of a group of a tile, if it has any, follow its 16 scales.
    """

    @staticmethod
    def shapes(shape: Shape, encoding: IntegerEncoding) -> tuple[Shape, Shape]:
        """Of the stored codes and scales, for a matrix of `[outputs, inputs]`."""
        tiles, inputs = round_up(shape[0], TILE) // TILE, round_up(shape[1], encoding.group_size)
        scales = (tiles, inputs // encoding.group_size, TILE * (1 + encoding.has_offsets))
        return (tiles, inputs // BLOCK, encoding.bits, LINE), scales

    @staticmethod
    def encoding(codes: Tensor, scales: Tensor) -> IntegerEncoding:
        return IntegerEncoding(codes.shape[2], codes.shape[1] * BLOCK // scales.shape[1], scales.shape[2] > TILE)

    @staticmethod
    def pack(codes: Tensor, scales: Tensor, offsets: Tensor | None, encoding: IntegerEncoding) -> tuple[Tensor, Tensor]:
        spare = (0, 0, 0, -len(codes) % TILE)
        packed = packing.pack(functional.pad(codes, spare, value=encoding.zero_point), encoding.bits)
        parts = (functional.pad(each.half(), spare) for each in (scales, offsets) if each is not None)
        return packed, torch.cat([each.unflatten(0, (-1, TILE)).transpose(1, 2) for each in parts], 2).contiguous()

    def codes(self, stored: Tensor, outputs: int) -> Tensor:
        return packing.unpack(stored)[:outputs]

    def scales(self, stored: Tensor, outputs: int) -> Tensor:
        return stored[..., :TILE].transpose(1, 2).flatten(0, 1)[:outputs]


@dataclass(frozen=True)
class InputMajor:
    """A row for each input, so that a kernel can skip all the weights of an input that is zero.

    Long rows are read fastest, so the matrices of a group lie side by side in one sheet of `[inputs, columns]`. Each is
    padded with zeros to whole strips of 64 outputs.
    """

    sheet: str
    """The name that the sheet is stored under."""
    start: int
    """The matrix's first column."""
    columns: int
    """Of the whole sheet."""

    @staticmethod
    def shapes(shape: Shape, encoding: IntegerEncoding) -> tuple[Shape, Shape]:
        """Of the stored codes and scales, for a sheet that holds `[columns, inputs]`."""
        columns, inputs = shape[0], round_up(shape[1], encoding.group_size)
        return (inputs, columns // STRIP, OCTET * encoding.bits), (inputs // encoding.group_size, columns)

    @staticmethod
    def encoding(codes: Tensor, scales: Tensor) -> IntegerEncoding:
        return IntegerEncoding(codes.shape[2] // OCTET, len(codes) // len(scales))

    @staticmethod
    def join(matrices: list[Tensor]) -> Tensor:
        return torch.cat([functional.pad(each.T, (0, -len(each) % STRIP)) for each in matrices], 1).contiguous()

    def view(self, sheet: Tensor, outputs: int) -> Tensor:
        """This matrix's part of a sheet of floats, as `[outputs, inputs]`."""
        return sheet[:, self.start : self.start + outputs].T

    def whole(self, view: Tensor) -> Tensor:
        """The inverse of `view`."""
        return view.as_strided((view.shape[1], self.columns), (self.columns, 1), view.storage_offset() - self.start)

    def codes(self, stored: Tensor, outputs: int) -> Tensor:
        strips = stored[:, self.start // STRIP : round_up(self.start + outputs, STRIP) // STRIP]
        return packing.unpack_strips(strips).T[:outputs].contiguous()

    def scales(self, stored: Tensor, outputs: int) -> Tensor:
        return self.view(stored, outputs)


@dataclass(frozen=True)
class ByteRows:
    """8-bit integers, row after row, for a kernel that reads a row at a time. Builds have it, and artifacts do not."""

    @staticmethod
    def encoding(codes: Tensor, scales: Tensor) -> IntegerEncoding:
        return IntegerEncoding(8, codes.shape[1] // scales.shape[1])

    def codes(self, stored: Tensor, outputs: int) -> Tensor:
        return stored

    def scales(self, stored: Tensor, outputs: int) -> Tensor:
        return stored


Layout = RowMajor | Tiled | InputMajor | ByteRows
