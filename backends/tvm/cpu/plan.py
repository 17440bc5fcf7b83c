"""What a build tells its executor: the tensors to pass to the VM, and which of them carry a step in and out.

Every tensor is allocated once, for the largest step, so a step allocates nothing.
"""

from dataclasses import dataclass
from enum import IntEnum
from pathlib import Path
from typing import Self

from pydantic import BaseModel

from infopt.ir.signature import Window

from ..executable import PLAN
from ..pages import Pool

MAX_THREADS = 256
FILL_STATIC = "fill_static"
"""The VM function that moves `Io.static` into the static pool."""


class Place(IntEnum):
    """The columns of `Io.places`. A token sees the first `RUN` entries of its slot, then its row of `Io.paths`."""

    TABLE = 0
    """Where its slot's list starts in `Io.pages`."""
    ENTRY = 1
    """The entry that it writes."""
    RUN = 2
    LENGTH = 3
    """How many entries it sees in all."""


@dataclass(frozen=True)
class Stored:
    """A tensor of the artifact's weights."""

    name: str


@dataclass(frozen=True)
class Scratch:
    shape: tuple[int, ...]
    dtype: str


@dataclass(frozen=True)
class Io:
    """Indexes into `Plan.tensors`."""

    ids: int
    positions: int
    wanted: int
    states: int
    generated: int
    is_long: int
    adapter: int
    token_types: int
    pooled: int
    frames: int
    static: int
    pages: int
    """The page numbers of the step's slots, one list after another."""
    places: int
    paths: int
    too_old: list[tuple[Window, int]]
    """For each window, how many of the entries that a token sees lie outside it."""
    spans: int
    updates: int
    """For recurrent layers. `updates.py` has their columns."""
    expert_bytes: int
    """A counter of those that were read."""
    top_logits: int
    top_ids: int
    static_pages: int
    static_places: int
    """As `pages` and `places`, for the static pool."""


@dataclass(frozen=True)
class Outputs:
    hidden: int
    logits: int
    features: int | None = None


class Plan(BaseModel, frozen=True):
    """Each graph is a VM function of `(tensors, caches, threads, tokens, rows, spans, k)`.

    `caches` has each pool's `page_arrays`, with a leading axis of pages, and last those of any `static_pool`.
    """

    tensors: list[Stored | Scratch]
    pools: list[Pool]
    io: Io
    outputs: dict[str, Outputs]
    static_pool: Pool | None = None
    kernels: str = ""
    """Their instruction set and CPU, for people."""

    @classmethod
    def read(cls, folder: Path) -> Self:
        return cls.model_validate_json((folder / PLAN).read_bytes())
