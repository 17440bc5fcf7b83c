"""From kernels to a cubin: TVM writes them as CUDA C++, and nvcc compiles that."""

import shutil
import subprocess
import tempfile
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import tvm
import tvm_ffi
from tvm import tirx

from infopt.errors import DeviceError, InfoptError, first_line

INTRINSICS = Path(__file__).with_name("kernels") / "intrinsics.cuh"

_HOOK = "tvm_callback_cuda_compile"
_HOOK_LOCK = threading.Lock()


def require_compilers() -> None:
    if tvm.support.cc.get_cc() is None:
        raise DeviceError("Building for CUDA with TVM needs a C++ compiler, which nvcc calls. Install g++ or clang++.")
    if not shutil.which("nvcc"):
        raise DeviceError("Building for CUDA with TVM needs nvcc. Install the CUDA 13 toolkit, or use 'ort'.")


def cuda_source(functions: Mapping[str, tirx.PrimFunc]) -> str:
    """It is the same for every architecture, and needs `INTRINSICS` before it."""
    target = tvm.target.Target({"kind": "cuda", "arch": "sm_80"})
    on_device = {"target": target, "calling_conv": int(tvm.ir.CallingConv.DEVICE_KERNEL_LAUNCH)}
    module = tvm.IRModule({name: x.with_attr(on_device | {"global_symbol": name}) for name, x in functions.items()})
    module = tirx.transform.LowerIntrin()(tirx.transform.FlattenBuffer()(module))
    with _without_compiling():
        return str(tvm_ffi.get_global_func("target.build.cuda")(module, target).inspect_source("cuda"))


def compile_source(source: str, arch: str, cubin: Path) -> str:
    """Returns the assembler's report of each kernel's registers and memory."""
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "kernels.cu")).write_text(source, encoding="utf-8")
        options = ["--cubin", f"--gpu-architecture={arch}", "--resource-usage", "--disable-warnings"]
        options += ["--prec-div=false", "--prec-sqrt=false"]  # They stay within 2 bits, and need no subroutine.
        command = ["nvcc", *options, "--pre-include", INTRINSICS, path, "--output-file", cubin]
        done = subprocess.run(list(map(str, command)), capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise InfoptError(f"Compiling the CUDA kernels for {arch} failed: {first_line(RuntimeError(done.stderr))}")
    return done.stderr


@contextmanager
def _without_compiling() -> Iterator[None]:
    """Where TVM finds a CUDA runtime, it passes the source that it writes to this hook."""
    with _HOOK_LOCK:
        before = tvm_ffi.get_global_func(_HOOK)
        tvm_ffi.register_global_func(_HOOK, lambda *_: bytearray(b"\0"), override=True)
        try:
            yield
        finally:
            tvm_ffi.register_global_func(_HOOK, before, override=True)
