"""The key-value cache as GroupQueryAttention wants it: for each layer, `[rows, kv_heads, capacity, head_size]`."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np

from infopt.runtime.executor import MAX_STEP_TOKENS, Floats, Integers
from infopt.runtime.memory import discard, lazy_zeros

from .plan import PARTS, Layer

_FIRST_CAPACITY = 512

Binding = tuple[str, int, type, tuple[int, ...], int]
"""A tensor as the runtime binds it: its device's kind and number, its type, its shape and its address."""


class DenseCache(ABC):
    """A slot gets a row while it has entries."""

    shrinks = True
    dtype: type = np.float32

    def __init__(self, layers: dict[int, Layer]) -> None:
        self.layers, self.rows, self.capacity = layers, 0, 0
        values = len(PARTS) * sum(layer.kv_heads * layer.head_size for layer in layers.values())
        self.entry_bytes = values * np.dtype(self.dtype).itemsize
        self.lengths: dict[int, int] = {}
        """By row."""
        self.arrays: dict[tuple[int, str], Any] = {}
        """By layer and part. The dict is replaced when the cache grows or shrinks."""
        self._slots: dict[int, int] = {}
        self._resize(1, _FIRST_CAPACITY)

    def reserve(self, slot: int, length: int) -> int:
        """The slot's row, which is about to have `length` entries."""
        if slot not in self._slots:
            self._slots[slot] = min(set(range(len(self._slots) + 1)) - set(self._slots.values()))
        self.make_room(length, row := self._slots[slot])
        self.lengths[row] = length
        return row

    def make_room(self, length: int, row: int = 0) -> None:
        capacity = self.capacity
        while capacity < length:
            capacity *= 2
        if row >= self.rows or capacity > self.capacity:
            self._resize(2 * self.rows if row >= self.rows else self.rows, capacity)

    def truncate(self, slot: int, length: int) -> None:
        if slot not in self._slots:
            return
        self._discard(row := self._slots[slot], length, self.lengths[row])
        self.lengths[row] = length
        if not length:
            del self.lengths[self._slots.pop(slot)]
        if self.shrinks and not self._slots and (self.rows, self.capacity) != (1, _FIRST_CAPACITY):
            self._resize(1, _FIRST_CAPACITY)

    def clear(self) -> None:
        self._slots, self.lengths = {}, {}
        if self.shrinks:
            self._resize(1, _FIRST_CAPACITY)

    def move(self, slot: int, sources: Integers, targets: Integers) -> None:
        self._transfer(self.arrays, self._slots[slot], sources, self.arrays, self._slots[slot], targets)

    def copy(self, source: int, target: int, length: int) -> None:
        row = self.reserve(target, length)
        self._transfer(self.arrays, self._slots[source], slice(length), self.arrays, row, slice(length))

    def read(self, slot: int, entries: Integers) -> list[Floats]:
        arrays, own = self._new_arrays(1, len(entries)), np.arange(len(entries))
        self._transfer(self.arrays, self._slots[slot], entries, arrays, 0, own)
        return [self._on_host(array)[0].swapaxes(0, 1) for array in arrays.values()]

    def _new_arrays(self, rows: int, capacity: int) -> dict[tuple[int, str], Any]:
        return {
            (number, part): self._zeros((rows, layer.kv_heads, capacity, layer.head_size))
            for number, layer in self.layers.items()
            for part in PARTS
        }

    def _resize(self, rows: int, capacity: int) -> None:
        arrays = self._new_arrays(rows, capacity)
        for row, length in self.lengths.items():
            self._transfer(self.arrays, row, slice(length), arrays, row, slice(length))
        self.arrays, self.rows, self.capacity = arrays, rows, capacity

    def _discard(self, row: int, start: int, stop: int) -> None:  # noqa: B027
        """These entries are no longer needed."""

    @abstractmethod
    def _on_host(self, array: Any) -> Floats: ...

    @abstractmethod
    def binding(self, layer: int, part: str, rows: range) -> Binding: ...

    @abstractmethod
    def _zeros(self, shape: tuple[int, ...]) -> Any: ...

    @abstractmethod
    def _transfer(
        self, old: dict, old_row: int, sources: Integers | slice, new: dict, new_row: int, targets: Integers | slice
    ) -> None:
        """Copy entries of every array."""


class HostCache(DenseCache):
    """Only the entries that are written take up memory."""

    def binding(self, layer: int, part: str, rows: range) -> Binding:
        return host_binding(self.arrays[layer, part][rows.start : rows.stop])

    def _zeros(self, shape: tuple[int, ...]) -> Any:
        return lazy_zeros(shape, self.dtype)

    def _on_host(self, array: Any) -> Floats:
        return array

    def _discard(self, row: int, start: int, stop: int) -> None:
        if not start or stop - start > MAX_STEP_TOKENS:
            for array in self.arrays.values():
                for head in array[row]:
                    discard(head[start:])

    def _transfer(
        self, old: dict, old_row: int, sources: Integers | slice, new: dict, new_row: int, targets: Integers | slice
    ) -> None:
        for key, array in new.items():
            array[new_row, :, targets] = old[key][old_row, :, sources]


def host_binding(array: Any) -> Binding:
    return "cpu", 0, array.dtype.type, array.shape, array.__array_interface__["data"][0]
