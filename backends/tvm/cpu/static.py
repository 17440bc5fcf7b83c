"""Holds static states in pages like the cache's, so that one attention kernel reads both."""

from collections.abc import Callable, Sequence

import numpy as np

from infopt.runtime.executor import MAX_STEP_TOKENS, Floats, Placement
from infopt.runtime.state.static import StaticMemory

from .. import ffi
from ..pages import Pool
from .cache import HostCache
from .machine import Machine
from .plan import FILL_STATIC, Place


class PagedStatic(StaticMemory):
    def __init__(self, machine: Machine, pool: Pool, caches: Callable[[], ffi.Object]) -> None:
        """`caches` gives the VM's argument of that name, with the arrays that `cache` has by then."""
        self._machine, self._caches, self.cache = machine, caches, HostCache([pool])
        self.entry_bytes, io = self.cache.entry_bytes, machine.plan.io
        self._rows, self._pages, self._places = (
            machine.arrays[x] for x in (io.static, io.static_pages, io.static_places)
        )

    def fill(self, number: int, rows: Floats) -> None:
        table = self.cache.reserve(number, 0, len(rows))
        self._pages[: len(table)] = table
        for start in range(0, len(rows), MAX_STEP_TOKENS):
            count = min(len(rows) - start, MAX_STEP_TOKENS)
            self._rows[:count] = rows[start : start + count]
            self._places[:count, Place.ENTRY] = np.arange(start, start + count)
            self._machine.run(FILL_STATIC, self._caches(), count, 0, 0, 0)

    def free(self, number: int) -> None:
        self.cache.truncate(number, 0)

    def clear(self) -> None:
        self.cache.clear()

    def describe(self, placements: Sequence[Placement]) -> None:
        """Tell the attention kernel that each token of a step sees all of its source."""
        token = listed = 0
        for placement in placements:
            assert placement.static
            (number, length), span = placement.static, slice(token, token := token + len(placement.tokens))
            table = self.cache.reserve(number, 0, 0)
            self._places[span] = length
            self._places[span, Place.TABLE], self._places[span, Place.ENTRY] = listed, length - 1
            self._pages[listed : (listed := listed + len(table))] = table
