"""The key-value cache as GroupQueryAttention wants it: for each layer, `[rows, kv_heads, capacity, head_size]`."""

from infopt.runtime.executor import Floats, Integers
from infopt.runtime.memory import lazy_zeros

from .plan import Layer

_FIRST_CAPACITY = 512


class DenseCache:
    """A slot gets a row while it has entries. Only the entries that are written take up memory."""

    def __init__(self, layers: dict[int, Layer]) -> None:
        self._layers = layers
        self._rows: dict[int, int] = {}
        self._lengths: dict[int, int] = {}
        self._size = (0, 0)
        self.arrays: dict[tuple[int, str], Floats] = {}
        """By layer and "key" or "value". The dict is replaced when the cache grows or shrinks."""
        self._resize(1, _FIRST_CAPACITY)

    def reserve(self, slot: int, length: int) -> int:
        """The slot's row, with room for `length` entries."""
        if slot not in self._rows:
            self._rows[slot] = min(set(range(len(self._rows) + 1)) - set(self._rows.values()))
        row, (rows, capacity) = self._rows[slot], self._size
        while capacity < length:
            capacity *= 2
        if row >= rows or capacity > self._size[1]:
            self._resize(2 * rows if row >= rows else rows, capacity)
        self._lengths[row] = length
        return row

    def truncate(self, slot: int, length: int) -> None:
        self._lengths[self._rows[slot]] = length
        if not length:
            del self._lengths[self._rows.pop(slot)]
        if not self._rows and self._size != (1, _FIRST_CAPACITY):
            self._resize(1, _FIRST_CAPACITY)

    def move(self, slot: int, sources: Integers, targets: Integers) -> None:
        for array in self.arrays.values():
            array[self._rows[slot], :, targets] = array[self._rows[slot], :, sources]

    def copy(self, source: int, target: int, length: int) -> None:
        row = self.reserve(target, length)
        for array in self.arrays.values():
            array[row, :, :length] = array[self._rows[source], :, :length]

    def _resize(self, rows: int, capacity: int) -> None:
        arrays = {
            (number, part): lazy_zeros((rows, layer.kv_heads, capacity, layer.head_size), "float32")
            for number, layer in self._layers.items()
            for part in ("key", "value")
        }
        for key, old in self.arrays.items():
            for row, length in self._lengths.items():
                arrays[key][row, :, :length] = old[row, :, :length]
        self.arrays, self._size = arrays, (rows, capacity)
