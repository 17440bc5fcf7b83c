"""What a CUDA build tells its executor: the memory to allocate, and the kernels to launch on it."""

from dataclasses import dataclass
from enum import IntEnum, StrEnum
from typing import Literal

from pydantic import BaseModel

from infopt.ir.signature import Window
from infopt.runtime.executor import MAX_STEP_TOKENS

from ..pages import PAGE
from .pages import PageLayout

CUBIN = "kernels.cubin"
TILE, CHUNK = 16, 64
"""The outputs and inputs that a matrix is cut into. `weights` has the layout."""
PATH_WORDS = MAX_STEP_TOKENS // PAGE + 1

Count = Literal["tokens", "rows", "spans", "k", "moves"]
"""The integers that launches depend on. Lengths are not among them, so a captured step serves any context."""


class Region(StrEnum):
    """The memory that the executor itself reads or writes."""

    TOKENS = "@tokens"
    """A row of int32 for each token, and after the step's last row, each span's list of pages."""
    STATES = "@states"
    SPANS = "@spans"
    UPDATES = "@updates"
    TOP = "@top"
    """For each row, `MAX_TOP_K` pairs of a logit and a token."""
    MOVES = "@moves"
    CACHE = "@cache"


class Column(IntEnum):
    """Of a token's row. After these comes one for each window, with the first entry that the token sees."""

    IDS, POSITIONS, GENERATED, IS_LONG, ADAPTER = range(5)
    WANTED = 5
    """The token that gives the result in this row."""
    TABLE = 6
    """Where its span's list of pages starts."""
    ENTRY = 7
    """Its own, within its slot."""
    TARGET = 8
    """The same, counted through all pages."""
    CACHED = 9
    """Its span's first entry."""
    REST = 10
    """The tokens of its span from this one on."""
    LENGTH = 11
    """The entries on its path, those in the cache included."""
    PATH = 12
    """A word for each page from that of `CACHED` on, with a bit for each entry that is not on another branch."""


def table_width(windows: int) -> int:
    return Column.PATH + PATH_WORDS + windows


@dataclass(frozen=True)
class MatrixFormat:
    bits: int
    """16 stands for floats."""
    group_size: int = CHUNK
    has_offsets: bool = False

    @property
    def planes(self) -> list[int]:
        """Their widths, least significant first."""
        return [bits for bits in (16, 8, 4, 2, 1) if self.bits & bits]

    @property
    def scale_words(self) -> int:
        return 0 if self.bits == 16 else 1 + self.has_offsets

    @property
    def tensors(self) -> int:
        return len(self.planes) + bool(self.scale_words)


@dataclass(frozen=True)
class MatrixSource:
    """The program's weights that one repacked matrix is made of."""

    weights: tuple[str, ...]
    format: MatrixFormat
    stacked: int = 1
    """How many matrices each weight holds. Each starts a new tile."""
    paired: int = 0
    """If not 0, each tile has 8 outputs and then the 8 that lie this far after them in the joined weights."""

    @property
    def tensors(self) -> list[str]:
        return [f"{'+'.join(self.weights)}/{self.stacked}/{self.paired}/{n}" for n in range(self.format.tensors)]


@dataclass(frozen=True)
class Address:
    region: str
    offset: int = 0


@dataclass(frozen=True)
class Grid:
    """The blocks of a launch. Its first axis has one for each `per` items, where a `count` of 1 is `times` items."""

    count: Count
    y: int = 1
    z: int = 1
    times: int = 1
    per: int = 1
    most_blocks: int = 2**31 - 1
    fewest: int = 1
    most: int = 2**31 - 1
    """With a count outside these bounds, the kernel is not launched."""

    def blocks(self, count: int) -> int:
        return min(-(-count * self.times // self.per), self.most_blocks) if self.fewest <= count <= self.most else 0


@dataclass(frozen=True)
class Launch:
    kernel: str
    threads: int
    grid: Grid
    arguments: tuple[int | Count | Address, ...]


@dataclass(frozen=True)
class GraphPlan:
    launches: list[Launch]
    top_k: list[Launch]
    """These follow in a step that wants only the greatest logits."""
    outputs: list[Address]
    """The hidden states, the logits and any features."""


class Plan(BaseModel, frozen=True):
    matrices: list[MatrixSource]
    vectors: list[str]
    scratch: dict[str, int]
    """The sizes of the regions that only kernels use, which start as zeros."""
    pages: PageLayout
    windows: list[Window]
    graphs: dict[str, GraphPlan]
    move: list[Launch]

    @property
    def weights(self) -> list[str]:
        return [*self.vectors, *(name for matrix in self.matrices for name in matrix.tensors)]
