"""Asks NVIDIA's driver for the GPU. The backends' libraries would only fail obscurely without one, or use the CPU."""

import ctypes
import re
import sys
import weakref
from collections.abc import Callable
from contextlib import suppress
from ctypes import byref
from typing import Any, NamedTuple

from infopt.errors import DeviceError, InfoptError, ResourceError, UsageError

_DRIVER = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"
_OUT_OF_MEMORY, _NO_DEVICE = 2, 100
_MAJOR, _MINOR = 75, 76
"""The attributes that give a device's compute capability."""
_OLDEST = 75


class Memory(NamedTuple):
    free: int
    total: int


def load_driver() -> Any:
    try:
        return ctypes.CDLL(_DRIVER)
    except OSError:
        raise cannot_start(f"NVIDIA's driver ({_DRIVER}) is not installed") from None


def device_arch() -> str:
    """The architecture, such as "sm_80", of the first GPU that the process can see."""
    driver = load_driver()
    if (status := driver.cuInit(0)) == _NO_DEVICE:
        raise cannot_start("the driver finds no GPU. Check nvidia-smi and CUDA_VISIBLE_DEVICES")
    device, major, minor = (ctypes.c_int() for _ in range(3))
    status = status or driver.cuDeviceGet(byref(device), 0)
    for value, attribute in ((major, _MAJOR), (minor, _MINOR)):
        status = status or driver.cuDeviceGetAttribute(byref(value), attribute, device)
    if status:
        raise cannot_start(f"the driver fails with CUDA error {status}. Check nvidia-smi")
    if (number := 10 * major.value + minor.value) < _OLDEST:
        raise cannot_start(f"the GPU is an sm_{number}, and CUDA 13 needs sm_{_OLDEST} or later")
    return f"sm_{number}"


def checked_arch(arch: str) -> str:
    if not (isinstance(arch, str) and re.fullmatch(r"sm_[1-9]\d\d?", arch) and int(arch[3:]) >= _OLDEST):
        raise UsageError(f"arch must be sm_{_OLDEST} or later, such as sm_80 (A100) or sm_90 (H100), not {arch!r}.")
    return arch


def cannot_start(cause: str) -> DeviceError:
    return DeviceError(f"CUDA cannot start: {cause}.")


class Gpu:
    """The first one, in the context that other libraries share. Most calls need `enter` first, in the same thread."""

    def __init__(self) -> None:
        self.arch, self._driver, self._context = device_arch(), load_driver(), ctypes.c_void_p()
        self.call("cuDevicePrimaryCtxRetain", byref(self._context), 0)
        self.enter()

    def call(self, function: str, *arguments: object) -> None:
        if (status := getattr(self._driver, function)(*arguments)) == _OUT_OF_MEMORY:
            raise ResourceError("The GPU is out of memory. Free some, or use a smaller model, or lower cache_memory.")
        if status:
            self._driver.cuGetErrorString(status, byref(text := ctypes.c_char_p()))
            raise DeviceError(f"CUDA failed in {function} with error {status}: {(text.value or b'unknown').decode()}.")

    def make(self, function: str, *arguments: object) -> ctypes.c_void_p:
        """The handle or address that a function gives through its first argument."""
        self.call(function, byref(handle := ctypes.c_void_p()), *arguments)
        return handle

    def enter(self) -> None:
        self.call("cuCtxSetCurrent", self._context)

    def memory(self) -> Memory:
        self.enter()
        self.call("cuMemGetInfo_v2", byref(free := ctypes.c_size_t()), byref(total := ctypes.c_size_t()))
        return Memory(free.value, total.value)

    def when_dropped(self, owner: object, free: Callable[[], object]) -> None:
        """That may be in any thread, with no caller to tell if the GPU has failed. At exit the driver frees it all."""

        def release() -> None:
            with suppress(InfoptError):
                self.call("cuCtxPushCurrent_v2", self._context)
                try:
                    free()
                finally:
                    self.call("cuCtxPopCurrent_v2", None)

        weakref.finalize(owner, release).atexit = False
