"""Memory, kernels and graphs on the GPU, through NVIDIA's driver alone. Each executor has a stream of its own."""

import ctypes
import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from ctypes import byref, c_int, c_size_t, c_uint, c_uint64, c_void_p
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from infopt.errors import InfoptError
from infopt.support.cuda import Gpu

_NON_BLOCKING, _RELAXED_CAPTURE, _OVERLAPPING_LAUNCH, _READ_WRITE = 1, 2, 6, 3
_ARGUMENT_BUFFER, _ARGUMENT_BYTES = 1, 2


class _LaunchAttribute(ctypes.Structure):
    _fields_ = (("id", c_int), ("padding", c_int), ("value", c_int * 16))


class _LaunchConfig(ctypes.Structure):
    _fields_ = (
        *(("grid", c_uint * 3), ("block", c_uint * 3), ("shared_bytes", c_uint), ("stream", c_void_p)),
        *(("attributes", ctypes.POINTER(_LaunchAttribute)), ("count", c_uint)),
    )


_ON_DEVICE = (c_int * 8)(1, 0, 1)
"""A `CUmemAllocationProp` for pinned memory on the first GPU."""
_ACCESS = (c_int * 3)(1, 0, _READ_WRITE)
_OVERLAPPING = ctypes.pointer(_LaunchAttribute(_OVERLAPPING_LAUNCH, 0, (1,)))


class Allocation:
    def __init__(self, gpu: Gpu, size: int) -> None:
        handle = gpu.make("cuMemAlloc_v2", c_size_t(max(size, 1)))
        self.address, self.size = handle.value or 0, size
        gpu.when_dropped(self, lambda: gpu.call("cuMemFree_v2", handle))


def pinned(gpu: Gpu, shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
    """Main memory that the GPU can copy to and from by itself."""
    size = max(math.prod(shape) * np.dtype(dtype).itemsize, 1)
    handle = gpu.make("cuMemAllocHost_v2", c_size_t(size))
    memory: Any = (ctypes.c_char * size).from_address(handle.value or 0)
    gpu.when_dropped(memory, lambda: gpu.call("cuMemFreeHost", handle))
    return np.frombuffer(memory, dtype, math.prod(shape)).reshape(shape)


class GrowingAllocation:
    """Memory that grows in place, within addresses that are reserved for all of the GPU's. So nothing is copied."""

    def __init__(self, gpu: Gpu, stream: "Stream") -> None:
        gpu.call("cuMemGetAllocationGranularity", byref(unit := c_size_t()), _ON_DEVICE, 0)
        self._gpu, self._stream, self._unit, self._ends = gpu, stream, unit.value, [0]
        reserved = c_size_t(-(-gpu.memory().total // unit.value) * unit.value)
        handle = gpu.make("cuMemAddressReserve", reserved, c_size_t(), c_uint64(), c_uint64())
        self.address, ends = handle.value or 0, self._ends

        def release() -> None:
            stream.wait()  # Unlike freeing, unmapping does not wait for the work that uses the memory.
            _unmap(gpu, handle.value or 0, ends, 0)
            gpu.call("cuMemAddressFree", handle, reserved)

        gpu.when_dropped(self, release)

    def resize(self, size: int) -> None:
        """New memory is zeros."""
        self._stream.wait()
        _unmap(self._gpu, self.address, self._ends, size)
        if (more := -(-size // self._unit) * self._unit - self._ends[-1]) > 0:
            self._grow(more)

    def _grow(self, size: int) -> None:
        gpu, start, length = self._gpu, c_uint64(self.address + self._ends[-1]), c_size_t(size)
        memory = gpu.make("cuMemCreate", length, _ON_DEVICE, c_uint64())
        try:
            gpu.call("cuMemMap", start, length, c_size_t(), memory, c_uint64())
            gpu.call("cuMemSetAccess", start, length, _ACCESS, c_size_t(1))
            self._stream.zero(start.value, size)
            self._ends.append(self._ends[-1] + size)
        except BaseException:
            with suppress(InfoptError):
                self._stream.wait()
                gpu.call("cuMemUnmap", start, length)
            raise
        finally:
            gpu.call("cuMemRelease", memory)  # It lasts for as long as it is mapped.


def _unmap(gpu: Gpu, address: int, ends: list[int], size: int) -> None:
    """The pieces that lie wholly past `size`."""
    while len(ends) > 1 and ends[-2] >= size:
        stop = ends.pop()
        gpu.call("cuMemUnmap", c_uint64(address + ends[-1]), c_size_t(stop - ends[-1]))


class Module:
    def __init__(self, gpu: Gpu, cubin: bytes) -> None:
        self._gpu = gpu
        self._handle = handle = gpu.make("cuModuleLoadData", cubin)
        gpu.when_dropped(self, lambda: gpu.call("cuModuleUnload", handle))

    def function(self, name: str) -> c_void_p:
        return self._gpu.make("cuModuleGetFunction", self._handle, name.encode())


class Graph:
    def __init__(self, gpu: Gpu, captured: c_void_p) -> None:
        self.handle = handle = gpu.make("cuGraphInstantiateWithFlags", captured, c_uint64())
        gpu.when_dropped(self, lambda: gpu.call("cuGraphExecDestroy", handle))


class Stream:
    """Its work is done in order, and none of it need have begun before `wait`."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self._handle = handle = gpu.make("cuStreamCreate", _NON_BLOCKING)
        gpu.when_dropped(self, lambda: gpu.call("cuStreamDestroy_v2", handle))

    def wait(self) -> None:
        self._gpu.call("cuStreamSynchronize", self._handle)

    def zero(self, address: int, size: int) -> None:
        self._gpu.call("cuMemsetD8Async", c_uint64(address), 0, c_size_t(size), self._handle)

    def copy(self, target: int, source: int, size: int) -> None:
        """Either may be in main memory. Unless that is `pinned`, the driver is done with it when this returns."""
        if size:
            self._gpu.call("cuMemcpyAsync", c_uint64(target), c_uint64(source), c_size_t(size), self._handle)

    def launch(
        self, function: c_void_p, grid: tuple[int, int, int], threads: int, arguments: Sequence[int], overlaps: bool
    ) -> None:
        """One that `overlaps` may start before the kernel ahead of it has ended. That needs sm_90."""
        values = (ctypes.c_int64 * len(arguments))(*arguments)
        size, config = c_size_t(8 * len(values)), _LaunchConfig(grid, (threads, 1, 1), 0, self._handle, _OVERLAPPING)
        config.count = overlaps
        extra = (c_void_p * 5)(_ARGUMENT_BUFFER, ctypes.addressof(values), _ARGUMENT_BYTES, ctypes.addressof(size))
        self._gpu.call("cuLaunchKernelEx", byref(config), function, None, extra)

    def capture(self, enqueue: Callable[[], None]) -> Graph:
        """Of the work that `enqueue` gives this stream, which is not done now."""
        captured = c_void_p()
        try:
            self._gpu.call("cuStreamBeginCapture_v2", self._handle, _RELAXED_CAPTURE)
            enqueue()
        finally:
            self._gpu.call("cuStreamEndCapture", self._handle, byref(captured))
        try:
            return Graph(self._gpu, captured)
        finally:
            self._gpu.call("cuGraphDestroy", captured)

    def replay(self, graph: Graph) -> None:
        self._gpu.call("cuGraphLaunch", graph.handle, self._handle)
