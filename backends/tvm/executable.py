"""A build's compiled code: a shared library or, where there was no linker, LLVM IR that is compiled at each load."""

import importlib
import itertools
import os
import shutil
import tempfile
import weakref
from pathlib import Path

from . import ffi

LIBRARY, BYTECODE, KERNELS = "model.so", "model.vm", "kernels.ll"
PLAN = "plan.json"

_loads = itertools.count(1)


def load(folder: Path) -> ffi.Object:
    """A copy of its own, so that it has its own thread pool, and nothing that happens to the file can crash it."""
    if (folder / LIBRARY).exists():
        return _load_copy(folder / LIBRARY)
    importlib.import_module("tvm")  # Its compiler registers the loader for LLVM IR.
    module = ffi.function("relax.ExecutableLoadFromFile")(str(folder / BYTECODE))
    ffi.function("ffi.ModuleImportModule")(module, ffi.function("ffi.ModuleLoadFromFile")(str(folder / KERNELS)))
    return module


def _load_copy(library: Path) -> ffi.Object:
    load_library = ffi.function("ffi.Module.load_from_file.so")
    if not hasattr(os, "memfd_create"):
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            return load_library(str(shutil.copy(library, folder)), "so")
    # In memory, since a container may have no folder that is both writable and executable.
    with os.fdopen(os.memfd_create("infopt-kernels"), "wb") as copy:
        copy.write(library.read_bytes())
        copy.flush()
        # The loader knows a library by its path, and descriptors are reused. So each load spells its path differently.
        detour = f"{next(_loads):b}".replace("0", "/").replace("1", "./")
        module = load_library(f"/proc/self/fd/{detour}{(kept := os.dup(copy.fileno()))}", "so")
    # For any error's backtrace, TVM reads each library by its path. Were that another file by then, it could crash.
    weakref.finalize(module, os.close, kept)
    return module
