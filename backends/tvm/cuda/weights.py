"""The weights, repacked so that each lane of a warp loads just what it gives to the tensor cores.

A matrix is cut into tiles of 16 outputs and chunks of 64 inputs. Of a tile's chunk, lane `4 * g + t` has inputs `16t`
to `16t + 15` of outputs `g` and `g + 8`. That is 16 pairs of neighbouring inputs, which alternate between the two
outputs, and needs one scale for each output. A word of a bit plane has the pairs' first halves in its low 16 bits and
their second halves in the high 16. A plane is `[tiles, chunks, loads, lanes, up to 4 words]`, and the scales are
`[tiles, groups, g, scale and any offset, 2 outputs]`. Floats are one plane of float16.
"""

import math
from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from infopt.ir import FloatWeight, QuantizedWeight, Weight
from infopt.ir.weights.spilling import spilled_tensor

from .plan import CHUNK, TILE, MatrixFormat, MatrixSource

_TILES_AT_ONCE = 256
_FLOAT16_EXPONENT = 14
"""A matrix of floats is scaled to this peak, so that as few of its entries as possible are too small for float16."""


def format_of(weight: Weight) -> MatrixFormat:
    if isinstance(weight, FloatWeight):
        return MatrixFormat(16)
    return MatrixFormat(weight.bits, weight.group_size, weight.encoding.has_offsets)


def exponent_of(weights: Sequence[Weight]) -> int:
    """The stored matrix is the real one divided by this power of two."""
    peaks = [float(x.abs()) for weight in weights if isinstance(weight, FloatWeight) for x in weight.tensor.aminmax()]
    return max(math.frexp(max(peaks))[1] - _FLOAT16_EXPONENT, -100) if peaks else 0


def repack(
    weights: Mapping[str, Weight], matrices: Sequence[MatrixSource], vectors: Sequence[str]
) -> dict[str, Tensor]:
    """By the names that a plan knows them under. Vectors and small tables are float32."""
    tensors = {name: weights[name].dense() for name in vectors}
    for source in matrices:
        packed = _matrix(source, [weights[name] for name in source.weights])
        tensors |= zip(source.tensors, map(spilled_tensor, packed), strict=True)
    return tensors


def _matrix(source: MatrixSource, parts: list[Weight]) -> Iterator[Tensor]:
    width = -(-parts[0].shape[1] // CHUNK) * CHUNK

    def tiles(rows: list[Tensor], columns: int) -> Tensor:
        """`[tiles, 2, g, columns]`."""
        stack = torch.cat(rows).unflatten(0, (source.stacked, -1))
        halves = stack.unflatten(1, (-1, 2, source.paired)).unbind(2) if source.paired else [stack[:, None]]
        height = TILE // len(halves)
        padded = (
            functional.pad(x, (0, columns - x.shape[2], 0, -x.shape[1] % height))
            for x in (x.flatten(1, 2) for x in halves)
        )
        return torch.stack([x.reshape(-1, height, columns) for x in padded], 1).view(-1, 2, TILE // 2, columns)

    if floats := [part.tensor for part in parts if isinstance(part, FloatWeight)]:
        floats = [x.transpose(1, 2).flatten(0, 1) if x.ndim == 3 else x for x in floats]
        pieces, factor = tiles(floats, width).split(_TILES_AT_ONCE), 2.0 ** -exponent_of(parts)
        yield torch.cat([_loads(_pairs((piece.float() * factor).half())) for piece in pieces])
        return
    quantized, place = [part for part in parts if isinstance(part, QuantizedWeight)], 0
    pieces = tiles([part.group_codes().flatten(1) for part in quantized], width).split(_TILES_AT_ONCE)
    for bits in source.format.planes:
        yield torch.cat([_loads(_fields(_pairs(piece >> place & 2**bits - 1), bits)) for piece in pieces])
        place += bits
    offsets = [x for part in quantized if (x := part.group_offsets()) is not None]
    kinds = filter(None, [[part.group_scales() for part in quantized], offsets])
    groups = [tiles(each, -(-width // source.format.group_size)).half() for each in kinds]
    yield torch.stack(groups).permute(1, 4, 3, 0, 2).contiguous()


def _pairs(tiles: Tensor) -> Tensor:
    """`[tiles, chunks, lanes, 16 pairs, 2]`."""
    return tiles.unflatten(3, (-1, 4, 8, 2)).permute(0, 3, 2, 4, 5, 1, 6).reshape(len(tiles), -1, 32, 16, 2)


def _fields(pairs: Tensor, bits: int) -> Tensor:
    """`[tiles, chunks, lanes, words, 2 halves, 2 bytes]`."""
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8)[:, None]
    return (pairs.unflatten(3, (bits, 2, -1)) << shifts).sum(-2, dtype=torch.uint8).transpose(-1, -2)


def _loads(lanes: Tensor) -> Tensor:
    words = lanes.flatten(3).contiguous().view(torch.uint8)
    return words.unflatten(3, (-1, min(words.shape[3], 16))).transpose(2, 3).contiguous()
