"""The cache's pages in main memory."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from infopt.runtime.executor import Floats, Integers
from infopt.runtime.memory import lazy_zeros, lengthened

from ..cache import PagedCache
from ..pages import PAGE, Pool


class HostCache(PagedCache):
    def __init__(self, pools: list[Pool]) -> None:
        self._pools, self._page_arrays = pools, [array for pool in pools for array in pool.page_arrays]
        self.room = 0
        """The bytes of address space to set aside for growing. Copying a large cache would stall a step for seconds."""
        self.arrays: list[NDArray[Any]] = []
        """Each pool's `page_arrays`. The list is replaced when the cache grows or shrinks."""
        super().__init__(sum(math.prod(shape) * np.dtype(kind).itemsize for shape, kind in self._page_arrays) // PAGE)

    def _reallocate(self, capacity: int, kept: int) -> None:
        if kept:
            self.arrays = [lengthened(x, capacity, self.room // (self.entry_bytes * PAGE)) for x in self.arrays]
        else:
            self.arrays = [lazy_zeros((capacity, *shape), dtype) for shape, dtype in self._page_arrays]

    def _copy_page(self, source: int, target: int) -> None:
        for array in self.arrays:
            array[target] = array[source]

    def _move(self, sources: Integers, targets: Integers) -> None:
        (old, old_line), (new, new_line) = np.divmod(sources, PAGE), np.divmod(targets, PAGE)
        for keys, values, *scales in self._by_pool():
            values[new, :, new_line] = values[old, :, old_line]
            for array in (keys, *scales):
                array[new, ..., new_line] = array[old, ..., old_line]

    def _read(self, entries: Integers) -> list[Floats]:
        (pages, lines), found = np.divmod(entries, PAGE), []
        for keys, values, *scales in self._by_pool():
            pair = [keys[pages, ..., lines].astype(np.float32), values[pages, :, lines].astype(np.float32)]
            found += [x * scales[0][pages, :, part, lines][..., None] if scales else x for part, x in enumerate(pair)]
        return found

    def _by_pool(self) -> Iterator[list[NDArray[Any]]]:
        rest = iter(self.arrays)
        return (list(itertools.islice(rest, len(pool.page_arrays))) for pool in self._pools)
