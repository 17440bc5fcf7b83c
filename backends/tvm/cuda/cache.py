"""What sequences keep on the GPU: the cache's pages, and recurrent state."""

import weakref
from collections.abc import Sequence

import numpy as np

from infopt.runtime.executor import Floats, Integers
from infopt.runtime.state.recurrent import StateMemory

from ..cache import PagedCache
from ..pages import PAGE
from .device import Device
from .driver import Allocation
from .pages import GREATEST_LEVEL, ZERO_POINT, Line
from .plan import Address, Plan, Region


class DeviceCache(PagedCache):
    growth = 1.125  # It grows in place, and every page takes memory whether or not it is written.

    def __init__(self, device: Device, plan: Plan, most_entries: int) -> None:
        self._device, self._layout, self._mover = device, plan.pages, plan.move
        device.allocate(Region.MOVES, 8 * most_entries)
        super().__init__(plan.pages.size // PAGE)

    def _reallocate(self, capacity: int, kept: int) -> None:
        self._device.gpu.enter()
        self._device.cache.resize(capacity * self._layout.size)

    def _copy_page(self, source: int, target: int) -> None:
        self._device.gpu.enter()
        start, size = self._device.cache.address, self._layout.size
        self._device.stream.copy(start + target * size, start + source * size, size)

    def _move(self, sources: Integers, targets: Integers) -> None:
        self._device.gpu.enter()
        self._device.upload(Region.MOVES, np.stack([sources, targets], 1).astype(np.int32))
        self._device.launch(self._mover, {"moves": len(sources)})

    def _read(self, entries: Integers) -> list[Floats]:
        self._device.gpu.enter()
        numbers, which = np.unique(entries // PAGE, return_inverse=True)
        pages, lines, found = np.empty((len(numbers), self._layout.size), np.uint8), entries % PAGE, []
        for page, number in zip(pages, numbers, strict=True):
            self._device.download(page, Address(Region.CACHE, int(number) * self._layout.size))
        self._device.stream.wait()
        for layer, offsets in zip(self._layout.formats, self._layout.offsets, strict=True):
            parts = [pages[:, offsets[x] :][:, : layer.kv_heads * layer.head_bytes(x)] for x in Line]
            for part, inner in ((Line.KEYS, 2), (Line.VALUES, 1)):
                stored = parts[part].view(np.uint8 if layer.is_int8 else np.float16)
                stored = stored.reshape(len(pages), layer.kv_heads, -1, PAGE, inner)[which, :, :, lines]
                rows = stored.reshape(len(entries), layer.kv_heads, -1)[..., : layer.head_size].astype(np.float32)
                if layer.is_int8:
                    scales = parts[Line.SCALES].view(np.float32).reshape(len(pages), -1, 2, PAGE)[which, :, part, lines]
                    found.append((rows - ZERO_POINT) * scales[..., None] / GREATEST_LEVEL)
                else:
                    found.append(rows * 2.0 ** layer.exponents[part])
        return found


class _LogRow:
    def __init__(self, memory: Allocation, spare: list[Allocation]) -> None:
        self.address = memory.address
        weakref.finalize(self, spare.append, memory)


class DeviceStates(StateMemory):
    def __init__(self, device: Device) -> None:
        self._device, self._spare_rows = device, list[Allocation]()  # Every draft needs one, and allocating is slow.

    def state(self, size: int, source: Allocation | None) -> Allocation:
        self._device.gpu.enter()
        state = Allocation(self._device.gpu, 4 * size)
        if source:
            self._device.stream.copy(state.address, source.address, state.size)
            self._device.stream.wait()  # The source may be dropped next.
        else:
            self._device.stream.zero(state.address, state.size)
        return state

    def log(self, rows: int, size: int) -> Sequence[_LogRow]:
        while len(self._spare_rows) < rows:
            self._device.gpu.enter()
            self._spare_rows.append(Allocation(self._device.gpu, 4 * size))
        return [_LogRow(self._spare_rows.pop(), self._spare_rows) for _ in range(rows)]
