"""From a module to a library with CUDA kernels."""

import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import tvm
import tvm_ffi
from tvm import relax
from tvm.support.nvcc import compile_cuda

from infopt.errors import DeviceError, InfoptError, first_line
from infopt.support.cpus import host_architecture

from .. import linking
from ..cpu.codegen import Cpu
from .gpu import CUBIN, HOOK, HOOK_LOCK
from .schedules import schedule


def target_for(arch: str) -> tvm.target.Target:
    """Host code only launches kernels, so it is built for any CPU of its kind."""
    limits = {"max_threads_per_block": 256, "max_shared_memory_per_block": 48 * 1024, "thread_warp_size": 32}
    return tvm.target.Target({"kind": "cuda", "arch": arch, **limits}, {"kind": "llvm", "mtriple": Cpu.host().triple})


def require_compilers() -> None:
    if tvm.support.cc.get_cc() is None:
        raise DeviceError("Building for CUDA with TVM needs a C++ compiler to link with. Install g++ or clang++.")
    if not shutil.which("nvcc"):
        raise DeviceError("Building for CUDA with TVM needs nvcc. Install the CUDA 13 toolkit, or use 'ort'.")


def save(module: tvm.IRModule, arch: str, folder: Path) -> None:
    """Where TVM has no CUDA runtime, its library holds only source, so the compiled kernels are kept beside it."""

    def compile_once(source: str) -> bytearray:
        if not (folder / CUBIN).exists():
            (folder / CUBIN).write_bytes(_compile(source, arch))
        return bytearray((folder / CUBIN).read_bytes())

    with _compiling_by(compile_once):
        executable = build(schedule(module, target := target_for(arch)), target)
    compile_once(cuda_source(executable))
    linking.save(executable, folder, host_architecture())


def _compile(source: str, arch: str) -> bytes:
    try:
        with target_for(arch):
            return bytes(compile_cuda(source, "cubin", arch, compiler="nvcc"))
    except RuntimeError as error:
        cause = first_line(RuntimeError(str(error).rpartition("Compilation error:")[2]))
        raise InfoptError(f"Compiling the CUDA kernels for {arch} failed: {cause}") from error


def build(module: tvm.IRModule, target: tvm.target.Target) -> Any:
    passes = [
        relax.transform.RemovePurityChecking(),
        relax.transform.CallTIRRewrite(),
        relax.transform.StaticPlanBlockMemory(),
        relax.transform.LowerAllocTensor(),
        relax.transform.KillAfterLastUse(),
        relax.transform.LowerRuntimeBuiltin(),
        relax.transform.ComputePrimValue(),
        relax.transform.VMShapeLower(),
        relax.transform.AttachGlobalSymbol(),
    ]
    return relax.build(module, target, relax_pipeline=tvm.ir.transform.Sequential(passes), tir_pipeline="s_tir")


def cuda_source(executable: Any) -> str:
    (kernels,) = executable.mod.imports[0].imports
    return str(kernels.inspect_source("cuda"))


@contextmanager
def _compiling_by(compile_source: Callable[[str], bytearray]) -> Iterator[None]:
    with HOOK_LOCK:
        before = tvm_ffi.get_global_func(HOOK)
        tvm_ffi.register_global_func(HOOK, compile_source, override=True)
        try:
            yield
        finally:
            tvm_ffi.register_global_func(HOOK, before, override=True)
