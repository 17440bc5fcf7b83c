"""The layout of the cache's pages on a GPU. A page holds its entries for every layer.

A head's keys are `[pairs of columns, entries, 2]` and its values `[columns, entries]`, which is how the tensor cores
take them. In int8 it also has float32 scales, `[2, entries]`. So a page consists of lines, with a unit of 1, 2 or 4
bytes for each entry. Lines of one unit lie together, so that moving an entry needs no knowledge of layers.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import Self

from ..pages import PAGE

ZERO_POINT, GREATEST_LEVEL = 128, 127
"""Of int8. A scale is the magnitude that the greatest level stands for."""


class Line(IntEnum):
    KEYS, VALUES, SCALES = range(3)


@dataclass(frozen=True)
class CacheFormat:
    kv_heads: int
    head_size: int
    is_int8: bool
    exponents: tuple[int, int]
    """In float16, keys and values are divided by these powers of two."""
    page_bytes: int = 0

    @property
    def padded_size(self) -> int:
        return -(-self.head_size // 8) * 8

    @property
    def element_bytes(self) -> int:
        return 1 if self.is_int8 else 2

    def unit(self, part: Line) -> int:
        return (2 * self.element_bytes, self.element_bytes, 4)[part]

    def head_bytes(self, part: Line) -> int:
        return PAGE * (8 * self.is_int8 if part is Line.SCALES else self.padded_size * self.element_bytes)


@dataclass(frozen=True)
class Area:
    unit: int
    start: int
    lines: int


@dataclass(frozen=True)
class PageLayout:
    size: int
    formats: list[CacheFormat]
    offsets: list[list[int]]
    """For each layer, where each kind of its lines starts."""
    areas: list[Area]

    @classmethod
    def of(cls, formats: Sequence[CacheFormat]) -> Self:
        offsets, areas, size = [[0] * len(Line) for _ in formats], [], 0
        for unit in (4, 2, 1):
            start = size
            for layer, own in zip(formats, offsets, strict=True):
                for part in (part for part in Line if layer.unit(part) == unit):
                    own[part] = size
                    size += layer.kv_heads * layer.head_bytes(part)
            if size > start:
                areas.append(Area(unit, start, (size - start) // (unit * PAGE)))
        return cls(size, [replace(layer, page_bytes=size) for layer in formats], offsets, areas)
