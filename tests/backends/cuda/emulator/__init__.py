"""A stand-in for nvcc and NVIDIA's driver, on which TVM's CUDA kernels really run. It is one A100, with main memory."""

import ctypes
import functools
import mmap
import platform
import subprocess
import tempfile
from collections import Counter
from pathlib import Path

MEMORY = 4 * 2**30
_OUT_OF_MEMORY, _INVALID_HANDLE = 2, 400
_ATTRIBUTES = {36: 1, 37: 8, 75: 8, 76: 0}
"""The memory's clock and width, and the compute capability."""


@functools.cache
def _library(source):
    with tempfile.TemporaryDirectory() as folder:
        for header in ("cuda.h", "math_constants.h"):
            Path(folder, header).touch()
        flags = ["-O1", "-w", "-fwrapv", "-fno-strict-aliasing", "-U_FORTIFY_SOURCE", "-shared", "-fPIC"]
        flags += ["-mf16c", "-fcf-protection=none"] if platform.machine() == "x86_64" else []
        includes, library = ["-I", folder, "-include", Path(__file__).with_name("intrinsics.h")], Path(folder, "a.so")
        subprocess.run(["g++", *flags, *includes, "-xc++", "-", "-o", library], input=source, text=True, check=True)
        return library.read_bytes()


def compile_source(source, arch, cubin):
    cubin.write_bytes(_library(source))


def _give(pointer, value):
    pointer._obj.value = value


class Driver:
    """Work is done as soon as it is given, unless it is being captured. `calls` counts those of each function."""

    def __init__(self):
        self.calls, self._objects, self._captured, self._used = Counter(), {}, None, 0

    def __getattr__(self, name):
        """The functions that have nothing to do here only succeed."""
        if not name.startswith("cu"):
            raise AttributeError(name)
        function = getattr(type(self), f"_{name}", lambda *_: 0)

        def counted(*arguments):
            self.calls[name] += 1
            return function(self, *arguments) or 0

        return counted

    def _keep(self, pointer, thing, handle=None):
        self._objects[handle := handle or id(thing)] = thing
        _give(pointer, handle)

    def _enqueue(self, work):
        work() if self._captured is None else self._captured.append(work)

    def _map(self, pointer, size, *_):
        memory = mmap.mmap(-1, size.value, flags=mmap.MAP_PRIVATE)
        self._keep(pointer, memory, ctypes.addressof(ctypes.c_char.from_buffer(memory)))

    def _drop(self, handle, *_):
        return _INVALID_HANDLE if self._objects.pop(handle.value, None) is None else 0

    _cuMemAllocHost_v2 = _cuMemAddressReserve = _map
    _cuMemFreeHost = _cuMemAddressFree = _cuGraphDestroy = _cuGraphExecDestroy = _drop

    def _cuDeviceGetAttribute(self, pointer, attribute, device):
        _give(pointer, _ATTRIBUTES[attribute])

    def _cuMemGetInfo_v2(self, free, total):
        _give(free, MEMORY - self._used), _give(total, MEMORY)

    def _cuMemGetAllocationGranularity(self, pointer, *_):
        _give(pointer, 2**16)

    def _cuMemAlloc_v2(self, pointer, size):
        """New memory is full of NaN."""
        if self._cuMemCreate(None, size):
            return _OUT_OF_MEMORY
        self._map(pointer, size)
        return self._cuMemMap(pointer._obj, size)

    def _cuMemFree_v2(self, address):
        self._used -= len(self._objects.pop(address.value))

    def _cuMemCreate(self, pointer, size, *_):
        return _OUT_OF_MEMORY if self._used + size.value > MEMORY else 0

    def _cuMemMap(self, address, size, *_):
        self._used += size.value
        ctypes.memset(address.value, 255, size.value)

    def _cuMemUnmap(self, address, size):
        self._used -= size.value

    def _cuMemsetD8Async(self, address, byte, size, stream):
        self._enqueue(lambda: ctypes.memset(address.value, byte, size.value))

    def _cuMemcpyAsync(self, target, source, size, stream):
        self._enqueue(lambda: ctypes.memmove(target.value, source.value, size.value))

    def _cuModuleLoadData(self, pointer, image):
        self._keep(pointer, _loaded(image))

    def _cuModuleGetFunction(self, pointer, module, name):
        library = self._objects[module.value]
        self._keep(pointer, functools.partial(library.launch, getattr(library, name.decode())))

    def _cuLaunchKernelEx(self, config, function, _, extra):
        arguments = ctypes.string_at(extra[1], ctypes.c_size_t.from_address(extra[3]).value)
        launch, sizes = self._objects[function.value], config._obj
        self._enqueue(lambda: launch(sizes.grid, sizes.block[0], arguments, ctypes.c_size_t(len(arguments))))

    def _cuStreamBeginCapture_v2(self, *_):
        self._captured = []

    def _cuStreamEndCapture(self, stream, pointer):
        self._keep(pointer, self._captured)
        self._captured = None

    def _cuStreamSynchronize(self, stream):
        assert self._captured is None

    def _cuGraphInstantiateWithFlags(self, pointer, graph, flags):
        self._keep(pointer, [*self._objects[graph.value]])

    def _cuGraphLaunch(self, graph, stream):
        for work in self._objects[graph.value]:
            work()


@functools.cache
def _loaded(image):
    """Its calls hold the GIL, since a library has one set of fibers."""
    with tempfile.NamedTemporaryFile(suffix=".so") as file:
        file.write(image), file.flush()
        return ctypes.PyDLL(file.name)


DRIVER = Driver()
