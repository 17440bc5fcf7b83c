"""The paged key-value cache (PagedAttention, Kwon et al., 2023).

Pages go to slots as they grow, so memory follows the tokens in use. Slots with a common prefix share its pages, and
a shared page is copied before it is written.
"""

from abc import ABC, abstractmethod
from collections import Counter
from typing import ClassVar

import numpy as np

from infopt.ir.signature import Signature
from infopt.runtime.executor import Executor, Floats, Integers
from infopt.runtime.state.recurrent import StateMemory

from .pages import PAGE

_FIRST_PAGES = 32


class PagedCache(ABC):
    """Keeps the books. A device supplies the memory."""

    growth: ClassVar[float] = 2

    def __init__(self, entry_bytes: int) -> None:
        self.entry_bytes = entry_bytes
        self._tables: dict[int, list[int]] = {}
        self._users = Counter[int]()
        self._free: list[int] = []
        self._capacity = 0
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
        return self._read(self.entries(slot, entries))

    def entries(self, slot: int, own: Integers) -> Integers:
        """A slot's entries, counted through all pages."""
        return np.array(self._tables[slot])[own // PAGE] * PAGE + own % PAGE

    def _new_page(self) -> int:
        if not self._free:
            self._resize(max(int(self.growth * self._capacity), _FIRST_PAGES))
        self._users[page := self._free.pop()] = 1
        return page

    def _resize(self, capacity: int) -> None:
        """Grow a cache that is full, or shrink one that is empty."""
        kept = self._capacity if capacity > self._capacity else 0
        # In this order, Ctrl-C cannot leave a page on offer that the memory does not have.
        self._capacity, self._free = kept, []
        self._reallocate(capacity, kept)
        self._capacity, self._free = capacity, list(reversed(range(kept, capacity)))

    # Here, entries are counted through all pages.

    @abstractmethod
    def _reallocate(self, capacity: int, kept: int) -> None:
        """Have memory for so many pages, with the first `kept` of the present ones."""

    @abstractmethod
    def _copy_page(self, source: int, target: int) -> None: ...

    @abstractmethod
    def _move(self, sources: Integers, targets: Integers) -> None: ...

    @abstractmethod
    def _read(self, entries: Integers) -> list[Floats]: ...


class PagedExecutor(Executor):
    shares_prefixes = True

    def __init__(self, signature: Signature, cache: PagedCache, states: StateMemory | None = None) -> None:
        super().__init__(signature, cache.entry_bytes, states)
        self._cache = cache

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
