"""A GPU as a build sees it: where its kernels are compiled for, and how they get into a process."""

import ctypes
import sys
import threading
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from infopt.support.cuda import cannot_start

from .. import executable, ffi, libraries

CUBIN = "kernels.cubin"
HOOK = "tvm_callback_cuda_compile"
"""TVM calls this function whenever it needs CUDA source compiled: as it builds if it can, or else as it loads."""
HOOK_LOCK = threading.Lock()

_PIP_RUNTIME = "nvidia/cu13/lib/libcudart.so.13"


@dataclass(frozen=True)
class Gpu:
    arch: str

    def device(self) -> ffi.Device:
        """The system's loader does not look for the CUDA runtime where pip puts it."""
        for name in ("tvm_ffi", "tvm_runtime"):
            libraries.load(name)
        for runtime in [Path(_PIP_RUNTIME).name, *(Path(folder, _PIP_RUNTIME) for folder in sys.path)]:
            with suppress(OSError):
                ctypes.CDLL(str(runtime))
                libraries.load("tvm_runtime_cuda")
                return ffi.CUDA
        raise cannot_start("TVM cannot load the CUDA 13 runtime (libcudart.so.13). Install the [gpu] extra")

    def require_compilers(self) -> None:
        from .codegen import require_compilers

        require_compilers()

    def save(self, module: Any, folder: Path) -> None:
        from .codegen import save

        save(module, self.arch, folder)

    def load(self, folder: Path) -> ffi.Object:
        with HOOK_LOCK, ffi.answering(HOOK, (folder / CUBIN).read_bytes()):
            return executable.load(folder)
