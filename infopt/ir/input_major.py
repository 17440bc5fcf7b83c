"""Matrices stored an input at a time, so that a kernel can pass over all the weights of an input that is zero.

They mean what the plain kinds mean. Long rows are read fastest, so the matrices of a group lie side by side in one
sheet. Each is padded with zeros to whole strips of 64 outputs.
"""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn import functional

from infopt.ir import packing
from infopt.ir.packing import STRIP, round_up
from infopt.ir.weights import FloatWeight, QuantizedWeight


@dataclass(frozen=True)
class Place:
    sheet: str
    """The name that the sheet is stored under."""
    start: int
    """The matrix's first column in it."""


@dataclass(frozen=True, eq=False)
class InputMajorFloat(FloatWeight):
    """`tensor` is a view of `sheet`, which is `[inputs, columns]`."""

    sheet: Tensor
    place: Place

    @classmethod
    def within(cls, sheet: Tensor, place: Place, outputs: int) -> Self:
        return cls(sheet[:, place.start : place.start + outputs].T, sheet, place)

    @property
    def columns(self) -> int:
        return self.sheet.shape[1]

    @property
    def format(self) -> str:
        return f"{super().format} input-major"

    def tensors(self, name: str) -> dict[str, Tensor]:
        return {self.place.sheet: self.sheet}


@dataclass(frozen=True, eq=False)
class InputMajorQuantized(QuantizedWeight):
    """`codes` and `scales` are the whole sheet's: uint8 `[inputs, strips, 8 * bits]`, float16 `[groups, columns]`."""

    place: Place

    @property
    def columns(self) -> int:
        return self.scales.shape[1]

    @property
    def bits(self) -> int:
        return self.codes.shape[2] // packing.OCTET

    @property
    def group_size(self) -> int:
        return len(self.codes) // len(self.scales)

    @property
    def format(self) -> str:
        return f"{super().format} input-major"

    @property
    def nbytes(self) -> int:
        return super().nbytes // self.columns * round_up(self.shape[0], STRIP)

    def group_codes(self) -> Tensor:
        strips = self.codes[:, self.place.start // STRIP :][:, : round_up(self.shape[0], STRIP) // STRIP]
        return packing.unpack_strips(strips).T[: self.shape[0]].contiguous().unflatten(1, (-1, self.group_size))

    def group_scales(self) -> Tensor:
        return self.scales.T[self.place.start :][: self.shape[0]].float()

    def tensors(self, name: str) -> dict[str, Tensor]:
        return super().tensors(self.place.sheet)


InputMajor = InputMajorFloat | InputMajorQuantized


def input_major(group: Mapping[str, Any]) -> dict[str, InputMajor]:
    """The same weights, which have one format and one number of inputs, in one sheet."""
    weights, sheet = list(group.values()), "+".join(group)
    starts = itertools.accumulate((round_up(weight.shape[0], STRIP) for weight in weights), initial=0)
    places = {name: Place(sheet, start) for name, start in zip(group, starts, strict=False)}
    if isinstance(weights[0], FloatWeight):
        joined = _side_by_side([weight.tensor for weight in weights])
        return {name: InputMajorFloat.within(joined, places[name], group[name].shape[0]) for name in group}
    codes = packing.pack_strips(_side_by_side([each.group_codes().flatten(1) for each in weights]), weights[0].bits)
    scales = _side_by_side([weight.group_scales().half() for weight in weights])
    return {name: InputMajorQuantized(group[name].shape, codes, scales, places[name]) for name in group}


def _side_by_side(matrices: list[Tensor]) -> Tensor:
    return torch.cat([functional.pad(each.T, (0, -len(each) % STRIP)) for each in matrices], 1).contiguous()
