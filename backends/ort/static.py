"""Holds static states as the graph's matmuls read them."""

from infopt.runtime.executor import Floats
from infopt.runtime.state.static import StaticMemory

from .plan import PARTS, Layer


class DenseStatic(StaticMemory):
    def __init__(self, sizes: Layer) -> None:
        self._sizes, self.entry_bytes = sizes, 4 * len(PARTS) * sizes.kv_heads * sizes.head_size
        self.parts: dict[int, list[Floats]] = {}
        """By number: keys of `[heads, head_size, tokens]`, and values of `[heads, tokens, head_size]`."""

    def fill(self, number: int, rows: Floats) -> None:
        keys, values = rows.reshape(len(rows), len(PARTS), self._sizes.kv_heads, -1).swapaxes(0, 1)
        self.parts[number] = [keys.transpose(1, 2, 0).copy(), values.transpose(1, 0, 2).copy()]

    def free(self, number: int) -> None:
        del self.parts[number]

    def clear(self) -> None:
        self.parts = {}
