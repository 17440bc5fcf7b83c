"""What a CUDA build tells its executor, and the VM functions that the two agree on."""

from enum import IntEnum, StrEnum

from pydantic import BaseModel

from infopt.ir.signature import Window

from ..pages import Pool

MOVE = "move"
"""The function of `(old caches, new caches, sources, targets)` that copies entries."""
_FEW_TOKENS = 16


class Size(StrEnum):
    """Each graph has a function for each size of step, since the best matmul for each is a different one."""

    ONE, FEW, MANY = "one", "few", "many"

    @classmethod
    def of(cls, tokens: int) -> "Size":
        return cls.ONE if tokens == 1 else cls.FEW if tokens <= _FEW_TOKENS else cls.MANY


class Column(IntEnum):
    """Of the table that has a row for each token."""

    ID = 0
    POSITION = 1
    GENERATED = 2
    IS_LONG = 3
    ENTRY = 4
    """The one that it writes, counted through all pages."""


class Plan(BaseModel, frozen=True):
    """A graph's function takes `(tokens, wanted, states, *seen, caches, weights)`, and gives the graph's outputs.

    `seen` has a table for each window, which lists the entries that each token sees, and is padded with -1.
    """

    weights: list[str]
    layers: list[Pool]
    """`caches` has each one's keys and then its values."""
    windows: list[Window]
    graphs: list[str]

    def step_name(self, graph: str, size: Size) -> str:
        return f"step_{self.graphs.index(graph)}_{size}"

    def top_name(self, graph: str) -> str:
        """The function from logits to the greatest of them and their tokens."""
        return f"top_{self.graphs.index(graph)}"
