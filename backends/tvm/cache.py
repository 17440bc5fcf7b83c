"""The paged key-value cache (PagedAttention, Kwon et al., 2023).

Pages go to slots as they grow, so memory follows the tokens in use. Slots with a common prefix share its pages, and
a shared page is copied before it is written.
"""

import itertools
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from infopt.ir.signature import Signature
from infopt.runtime.executor import Executor, Floats, Integers
from infopt.runtime.memory import lazy_zeros, lengthened

from .pages import PAGE, Pool

_FIRST_PAGES = 32
_MOST_ROOM = 8 * 2**30


class PagedCache:
    def __init__(self, pools: list[Pool]) -> None:
        self._pools, self._page_arrays = pools, [array for pool in pools for array in pool.page_arrays]
        self.entry_bytes = sum(math.prod(shape) * np.dtype(kind).itemsize for shape, kind in self._page_arrays) // PAGE
        self._tables: dict[int, list[int]] = {}
        self._users = Counter[int]()
        self._free: list[int] = []
        self._capacity = 0
        self.room = 0
        """The bytes of address space to set aside for growing. Copying a large cache would stall a step for seconds."""
        self.arrays: list[NDArray[Any]] = []
        """Each pool's `page_arrays`. The list is replaced when the cache grows or shrinks."""
        self._resize(_FIRST_PAGES)

    @property
    def held_entries(self) -> int:
        return (self._capacity - len(self._free)) * PAGE

    def reserve(self, slot: int, start: int, stop: int) -> list[int]:
        """The slot's pages, after making sure that those for entries `start` to `stop` are there and its own."""
        table = self._tables.setdefault(slot, [])
        for number in range(start // PAGE, -(-stop // PAGE)):
            if number == len(table):
                table.append(self._new_page())
            elif self._users[shared := table[number]] > 1:
                self._copy_page(shared, own := self._new_page())
                table[number] = own
                self._users[shared] -= 1
        return table

    def truncate(self, slot: int, length: int) -> None:
        table, needed = self._tables.get(slot, []), -(-length // PAGE)
        self._tables[slot] = table[:needed]
        for page in reversed(table[needed:]):
            self._users[page] -= 1
            if not self._users[page]:
                self._free.append(page)
        if self._capacity > _FIRST_PAGES and not any(self._tables.values()):
            self._resize(_FIRST_PAGES)

    def clear(self) -> None:
        self._tables, self._users = {}, Counter()
        self._resize(_FIRST_PAGES)

    def share(self, source: int, target: int, length: int) -> None:
        self._users.update(pages := self._tables[source][: -(-length // PAGE)])
        self._tables[target] = pages

    def move(self, slot: int, sources: Integers, targets: Integers) -> None:
        self.reserve(slot, int(targets[0]), int(targets[-1]) + 1)
        self._move(self.entries(slot, sources), self.entries(slot, targets))

    def read(self, slot: int, entries: Integers) -> list[Floats]:
        arrays, pages, lines = self._on_host(self.entries(slot, entries))
        found = []
        for keys, values, *scales in self._by_pool(arrays):
            pair = [keys[pages, ..., lines].astype(np.float32), values[pages, :, lines].astype(np.float32)]
            found += [x * scales[0][pages, :, part, lines][..., None] if scales else x for part, x in enumerate(pair)]
        return found

    def entries(self, slot: int, own: Integers) -> Integers:
        """A slot's entries, counted through all pages."""
        return np.array(self._tables[slot])[own // PAGE] * PAGE + own % PAGE

    def _new_page(self) -> int:
        if not self._free:
            self._resize(2 * self._capacity)
        self._users[page := self._free.pop()] = 1
        return page

    def _by_pool(self, arrays: Sequence[NDArray[Any]]) -> Iterator[list[NDArray[Any]]]:
        rest = iter(arrays)
        return (list(itertools.islice(rest, len(pool.page_arrays))) for pool in self._pools)

    def _resize(self, capacity: int) -> None:
        """Grow a cache that is full, or shrink one that is empty."""
        kept = self._capacity if capacity > self._capacity else 0
        arrays = self._reallocated(capacity, kept)
        # One assignment, so that Ctrl-C cannot leave a page on offer that the arrays do not have.
        self.arrays, self._capacity, self._free = arrays, capacity, list(reversed(range(kept, capacity)))

    # The rest touches the arrays, and so differs on a GPU.

    def _reallocated(self, capacity: int, kept: int) -> Any:
        """New arrays, with the first `kept` pages of the present ones."""
        if kept:
            return [lengthened(array, capacity, self.room // (self.entry_bytes * PAGE)) for array in self.arrays]
        return [lazy_zeros((capacity, *shape), dtype) for shape, dtype in self._page_arrays]

    def _copy_page(self, source: int, target: int) -> None:
        for array in self.arrays:
            array[target] = array[source]

    def _move(self, sources: Integers, targets: Integers) -> None:
        (old, old_line), (new, new_line) = np.divmod(sources, PAGE), np.divmod(targets, PAGE)
        for keys, values, *scales in self._by_pool(self.arrays):
            values[new, :, new_line] = values[old, :, old_line]
            for array in (keys, *scales):
                array[new, ..., new_line] = array[old, ..., old_line]

    def _on_host(self, entries: Integers) -> tuple[Sequence[NDArray[Any]], Integers, Integers]:
        """Arrays that NumPy can read, and the page and line of each entry in them."""
        return self.arrays, *np.divmod(entries, PAGE)


class PagedExecutor(Executor):
    shares_prefixes = True

    def __init__(self, signature: Signature, cache: PagedCache) -> None:
        super().__init__(signature, cache.entry_bytes)
        self._cache = cache

    def expect_cache(self, size: int) -> None:
        self._cache.room = min(2 * size, _MOST_ROOM)  # The last doubling may pass the size.

    def held_entries(self) -> int:
        return self._cache.held_entries

    def _move(self, slot: int, sources: Integers, targets: Integers) -> None:
        self._cache.move(slot, sources, targets)

    def _truncate(self, slot: int, length: int) -> None:
        self._cache.truncate(slot, length)

    def _clear(self) -> None:
        self._cache.clear()

    def _copy(self, source: int, target: int, length: int) -> None:
        self._cache.share(source, target, length)

    def _read(self, slot: int, entries: Integers) -> list[Floats]:
        return self._cache.read(slot, entries)
