"""Launch shapes, by architecture. The GPU check sweeps them, and gives the entry for `tuning.json`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

from pydantic import BaseModel, TypeAdapter

TABLE = Path(__file__).with_suffix(".json")


@dataclass(frozen=True)
class MatmulShape:
    tiles: int
    """Of 16 outputs, for each warp."""
    octets: int
    """Of 8 rows, for each warp."""
    across: int
    """A block's warps that take different tiles."""
    split: int
    """Its warps that share out the same tiles' inputs."""
    ahead: int
    """The chunks of 4-bit weights that a warp loads ahead."""
    prefetches: bool
    """Whether a block starts by asking for all its weights in the L2 cache."""
    starts_next_early: bool
    """Whether the next kernel may start with this one, rather than near its end."""

    @property
    def rows(self) -> int:
        return 8 * self.octets

    @property
    def block_tiles(self) -> int:
        return self.tiles * self.across


@dataclass(frozen=True)
class AttentionShape:
    warps: int
    least_pages: int
    """That each warp has, before a context is shared with another block."""
    blocks: int
    """That one token's attention may be spread over."""


class Tuning(BaseModel, frozen=True):
    matmul: dict[int, MatmulShape]
    """By the most tokens that each serves, in rising order."""
    attention: AttentionShape
    row_threads: int
    """Of a row kernel that has one block for each token."""

    @classmethod
    def table(cls) -> dict[str, Self]:
        return TypeAdapter(dict[str, cls]).validate_json(TABLE.read_bytes())  # type: ignore[valid-type]

    @classmethod
    def nearest(cls, arch: str) -> Self:
        table = cls.table()
        return table[min(table, key=lambda known: abs(int(known[3:]) - int(arch[3:])))]
