"""The stored layout of integer weights, which the CPU kernels read as it is.

A matrix of `[outputs, inputs]` codes is cut into tiles of 16 outputs and blocks of 32 inputs. A block has 8 quads:
a quad is 4 consecutive inputs for each of the 16 outputs, which at a byte a code is one 64-byte line and the operand
of a dot-product instruction. Narrower codes are split into bit planes, and a plane of `b` bits lays `8 / b` quads over
one line. So a block is `bits` lines, and a matrix is `[tiles, blocks, bits, 64]` bytes.
"""

from typing import NamedTuple

import torch
from torch import Tensor

TILE = 16
BLOCK = 32
QUADS = 8
LINE = 64

PLANES = {3: (2, 1), 4: (4,), 5: (4, 1), 6: (4, 2), 8: (8,)}
"""For each supported width, the widths of its bit planes, least significant first."""


class Field(NamedTuple):
    """Bits `shift` to `shift + size` of each byte of `line` are a code's bits from `place` up."""

    line: int
    shift: int
    size: int
    place: int


def fields(bits: int, quad: int) -> list[Field]:
    """Where in its block the codes of `quad` lie."""
    found, place = [], 0
    for size in PLANES[bits]:
        line, slot = divmod(quad, 8 // size)
        found.append(Field(place + line, slot * size, size, place))
        place += size
    return found


def round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


def pack(codes: Tensor, bits: int) -> Tensor:
    """Pack uint8 `codes` of whole tiles and blocks."""
    tiles, blocks = codes.shape[0] // TILE, codes.shape[1] // BLOCK
    words = codes.contiguous().view(torch.int32).view(tiles, TILE, blocks, QUADS)
    quads = words.permute(3, 0, 2, 1).contiguous().view(torch.uint8)
    packed = torch.zeros(tiles, blocks, bits, LINE, dtype=torch.uint8)
    for quad in range(QUADS):
        for line, shift, size, place in fields(bits, quad):
            packed[:, :, line] |= ((quads[quad] >> place) & (2**size - 1)) << shift
    return packed


def unpack(packed: Tensor) -> Tensor:
    """The inverse of `pack`."""
    tiles, blocks, bits, _ = packed.shape
    quads = torch.zeros(QUADS, tiles, blocks, LINE, dtype=torch.uint8)
    for quad in range(QUADS):
        for line, shift, size, place in fields(bits, quad):
            quads[quad] |= ((packed[:, :, line] >> shift) & (2**size - 1)) << place
    words = quads.view(torch.int32).permute(1, 3, 2, 0).contiguous()
    return words.view(torch.uint8).view(tiles * TILE, blocks * BLOCK)
