"""Turns GGUF's blocks into weights.

Within a group, a value is a straight line in its code. So the `gguf` package's own dequantization, of a block with all
its codes at the lowest and then at the highest, gives each group's line, and with that the codes.
"""

from typing import NamedTuple

import gguf
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from infopt.capture.sources.assembly import integer_weight, stacked
from infopt.errors import UnsupportedModelError
from infopt.ir import FloatWeight, Weight
from infopt.ir.weights.packing import TILE

from .header import StoredTensor

_CHUNK_ELEMENTS = 2**18
FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


class _Integers(NamedTuple):
    bits: int
    group_size: int
    has_offsets: bool
    codes: slice
    """The bytes of a block that hold them."""
    extremes: tuple[int, int] = (0x00, 0xFF)
    """What those bytes are if every code is the lowest, and the highest."""


INTEGERS = {
    "Q4_0": _Integers(4, 32, False, slice(2, None)),
    "Q4_1": _Integers(4, 32, True, slice(4, None)),
    "Q5_0": _Integers(5, 32, False, slice(2, None)),
    "Q5_1": _Integers(5, 32, True, slice(4, None)),
    "Q8_0": _Integers(8, 32, False, slice(2, None), (0x80, 0x7F)),
    "Q2_K": _Integers(2, 16, True, slice(16, 80)),
    "Q3_K": _Integers(3, 16, False, slice(96)),
    "Q4_K": _Integers(4, 32, True, slice(16, None)),
    "Q5_K": _Integers(5, 32, True, slice(16, None)),
    "Q6_K": _Integers(6, 16, False, slice(192)),
}


def require_readable(name: str, tensor: StoredTensor) -> None:
    try:
        gguf.dequantize(tensor.rows[:1], tensor.kind)
    except NotImplementedError:
        raise UnsupportedModelError(
            f"The tensor {name!r} has the type {tensor.kind.name}, which cannot be read. Use another quantization."
        ) from None


def read_rows(kind: gguf.GGMLQuantizationType, rows: NDArray[np.uint8]) -> Weight:
    """A matrix. Floats are not copied."""
    if kind.name in FLOATS:
        return FloatWeight(torch.from_numpy(rows).view(FLOATS[kind.name]))
    block, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    count = max(1, _CHUNK_ELEMENTS // (rows.shape[1] // block_bytes * block) // TILE) * TILE
    return stacked([_read_chunk(kind, rows[start : start + count]) for start in range(0, len(rows), count)])


def _read_chunk(kind: gguf.GGMLQuantizationType, rows: NDArray[np.uint8]) -> Weight:
    def decoded(blocks: NDArray[np.uint8]) -> Tensor:  # As one row, since the package loops over rows in Python.
        return torch.from_numpy(gguf.dequantize(blocks.reshape(1, -1), kind)).view(len(rows), -1)

    values = decoded(rows)
    if (form := INTEGERS.get(kind.name)) is None:
        return FloatWeight(values)

    def filled(byte: int) -> Tensor:
        blocks = rows.reshape(-1, gguf.GGML_QUANT_SIZES[kind][1]).copy()
        blocks[:, form.codes] = byte
        return decoded(blocks)[:, :: form.group_size, None]

    (lowest, highest), middle = map(filled, form.extremes), 2 ** (form.bits - 1)
    scales = (highest - lowest) / (2**form.bits - 1)
    codes = (values.view(len(rows), -1, form.group_size) - lowest).div_(torch.where(scales == 0, 1, scales)).round_()
    offsets = (lowest + middle * scales)[..., 0] if form.has_offsets else None
    return integer_weight(codes.sub_(middle).to(torch.int8).flatten(1), form.bits, scales[..., 0], offsets)
