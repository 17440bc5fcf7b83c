"""Asks NVIDIA's driver for the GPU. The backends' libraries would only fail obscurely without one, or use the CPU."""

import ctypes
import re
import sys

from infopt.errors import DeviceError, UsageError

_DRIVER = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"
_NO_DEVICE = 100
_MAJOR, _MINOR = 75, 76
"""The attributes that give a device's compute capability."""
_OLDEST = 75


def device_arch() -> str:
    """The architecture, such as "sm_80", of the first GPU that the process can see."""
    try:
        driver = ctypes.CDLL(_DRIVER)
    except OSError:
        raise cannot_start(f"NVIDIA's driver ({_DRIVER}) is not installed") from None
    if (status := driver.cuInit(0)) == _NO_DEVICE:
        raise cannot_start("the driver finds no GPU. Check nvidia-smi and CUDA_VISIBLE_DEVICES")
    device, major, minor = (ctypes.c_int() for _ in range(3))
    status = status or driver.cuDeviceGet(ctypes.byref(device), 0)
    for value, attribute in ((major, _MAJOR), (minor, _MINOR)):
        status = status or driver.cuDeviceGetAttribute(ctypes.byref(value), attribute, device)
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
