"""Saves and loads compiled code: as a shared library or, with no linker, as LLVM IR that is compiled at load."""

import hashlib
import logging
from pathlib import Path
from typing import Any

import tvm

from infopt.errors import InfoptError, first_line

_log = logging.getLogger("infopt")
_BYTECODE, _KERNELS = "model.vm", "kernels.ll"


def save(executable: Any, folder: Path) -> None:
    if tvm.support.cc.get_cc() is None:
        _log.warning(
            "There is no C compiler to link with, so each load will compile the kernels. "
            "Install g++ or clang++, then load with --rebuild."
        )
        executable.mod.write_to_file(str(folder / _BYTECODE), "")
        executable.mod.imports[0].write_to_file(str(folder / _KERNELS), "ll")
        return
    library = folder / "model.so"
    try:
        executable.export_library(str(library))
    except (RuntimeError, OSError) as error:
        cause = str(error).removeprefix("Compilation error:").strip()
        raise InfoptError(f"Linking the kernels failed; check CC and CXX. {first_line(RuntimeError(cause))}") from error
    # The dynamic loader knows a library by its path, and would hand back the one that this build replaces.
    library.rename(folder / f"model-{hashlib.sha256(library.read_bytes()).hexdigest()[:16]}.so")


def load(folder: Path) -> Any:
    for library in folder.glob("model-*.so"):
        return tvm.runtime.load_module(str(library))
    module = tvm.get_global_func("relax.ExecutableLoadFromFile")(str(folder / _BYTECODE))
    module.import_module(tvm.runtime.load_module(str(folder / _KERNELS)))
    return module
