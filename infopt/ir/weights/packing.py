"""The stored layout of integer weights, which the CPU kernels read as it is.

A matrix of `[outputs, inputs]` codes is cut into tiles of 16 outputs and blocks of 32 inputs. A block has 8 quads:
a quad is 4 consecutive inputs for each of the 16 outputs, which at a byte a code is one 64-byte line and the operand
of a dot-product instruction. Narrower codes are split into bit planes, and a plane of `b` bits lays `8 / b` quads over
one line. So a block is `bits` lines, and a matrix is `[tiles, blocks, bits, 64]` bytes.

The input-major layout, for sparse inputs, has a row for each input, cut into strips of 64 outputs. A strip has the same
bit planes, with octets of outputs in place of quads, and so lines of 8 bytes. Up to four lines of a plane make a run,
which holds the first halves of its lines and then the second halves, as AVX2's interleaving instructions want them.
"""

import itertools
from typing import NamedTuple

import torch
from torch import Tensor

TILE = 16
BLOCK = 32
QUADS = 8
LINE = 64
STRIP = 64
OCTET = 8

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


def runs(bits: int) -> list[range]:
    """The lines of each run of a strip."""
    sizes = (4, 4) if bits == 8 else PLANES[bits]
    return [range(stop - size, stop) for size, stop in zip(sizes, itertools.accumulate(sizes), strict=True)]


def pack(codes: Tensor, bits: int) -> Tensor:
    """Pack uint8 `codes` of whole tiles and blocks."""
    tiles, blocks = codes.shape[0] // TILE, codes.shape[1] // BLOCK
    words = codes.contiguous().view(torch.int32).view(tiles, TILE, blocks, QUADS)
    return _to_planes(words.permute(3, 0, 2, 1).contiguous().view(torch.uint8), bits)


def unpack(packed: Tensor) -> Tensor:
    """The inverse of `pack`."""
    words = _from_planes(packed).view(torch.int32).permute(1, 3, 2, 0).contiguous()
    return words.view(torch.uint8).view(len(packed) * TILE, -1)


def pack_strips(codes: Tensor, bits: int) -> Tensor:
    """Pack uint8 `codes` of `[inputs, outputs]`, in whole strips."""
    lines = _to_planes(codes.unflatten(1, (-1, QUADS, OCTET)).permute(2, 0, 1, 3), bits)
    return lines.view(torch.int32).flatten(2)[..., _order_of_halves(bits)].contiguous().view(torch.uint8)


def unpack_strips(packed: Tensor) -> Tensor:
    """The inverse of `pack_strips`."""
    halves = packed.view(torch.int32)[..., _order_of_halves(packed.shape[2] // OCTET).argsort()]
    return _from_planes(halves.contiguous().view(torch.uint8).unflatten(2, (-1, OCTET))).permute(1, 2, 0, 3).flatten(1)


def _order_of_halves(bits: int) -> Tensor:
    return torch.tensor([2 * line + half for run in runs(bits) for half in (0, 1) for line in run])


def _to_planes(quads: Tensor, bits: int) -> Tensor:
    """From `[8, rows, columns, bytes]` to `[rows, columns, bits, bytes]`."""
    packed = torch.zeros(*quads.shape[1:3], bits, quads.shape[3], dtype=torch.uint8)
    for quad in range(QUADS):
        for line, shift, size, place in fields(bits, quad):
            packed[:, :, line] |= ((quads[quad] >> place) & (2**size - 1)) << shift
    return packed


def _from_planes(packed: Tensor) -> Tensor:
    rows, columns, bits, length = packed.shape
    quads = torch.zeros(QUADS, rows, columns, length, dtype=torch.uint8)
    for quad in range(QUADS):
        for line, shift, size, place in fields(bits, quad):
            quads[quad] |= ((packed[:, :, line] >> shift) & (2**size - 1)) << place
    return quads
