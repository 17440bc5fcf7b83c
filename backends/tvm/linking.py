"""Writes compiled code into a build's folder, as `executable` loads it."""

import logging
import shutil
from pathlib import Path
from typing import Any

import tvm

from infopt.errors import DeviceError, InfoptError, first_line
from infopt.support.cpus import host_architecture

from .executable import BYTECODE, KERNELS, LIBRARY

_log = logging.getLogger("infopt")


def require_linker(architecture: str) -> str:
    if architecture == host_architecture():
        linker, remedy = tvm.support.cc.get_cc(), "Install g++ or clang++"
    else:
        linker = shutil.which(name := f"{architecture}-linux-gnu-gcc")
        remedy = f"Install {name}, which Debian has in gcc-{architecture.replace('_', '-')}-linux-gnu"
    if linker is None:
        raise DeviceError(f"Building for other machines needs a C compiler for {architecture} to link with. {remedy}.")
    return linker


def save(executable: Any, folder: Path, architecture: str) -> None:
    if architecture == host_architecture() and tvm.support.cc.get_cc() is None:
        _log.warning(
            "There is no C compiler to link with, so each load will compile the kernels. "
            "Install g++ or clang++, then load with --rebuild."
        )
        executable.mod.write_to_file(str(folder / BYTECODE), "")
        executable.mod.imports[0].write_to_file(str(folder / KERNELS), "ll")
        return
    try:
        executable.export_library(str(folder / LIBRARY), cc=require_linker(architecture))
    except (RuntimeError, OSError) as error:
        cause = str(error).removeprefix("Compilation error:").strip()
        raise InfoptError(f"Linking the kernels failed; check CC and CXX. {first_line(RuntimeError(cause))}") from error
