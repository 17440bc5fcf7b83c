"""Runs what is built for CUDA on the CPU, through the executors that would run it on a GPU."""

from contextlib import contextmanager, nullcontext
from functools import partial

import pytest
import tvm
import tvm_ffi
from infopt.backends.ort import cuda as ort_cuda
from infopt.backends.tvm import cuda as tvm_cuda
from infopt.backends.tvm import executable, ffi, linking
from infopt.backends.tvm.cuda import codegen, gpu, schedules
from tvm import tirx

import infopt.support.cuda
from infopt.support.cpus import host_architecture
from tests.conftest import BACKENDS

CUDA_ENGINES = [
    *(f"{backend} rehearsed" for backend in BACKENDS),
    *(pytest.param(f"{backend} cuda", marks=pytest.mark.gpu) for backend in BACKENDS),
]


class Unscheduled(gpu.Gpu):
    def device(self):
        return ffi.CPU

    def require_compilers(self):
        pass

    def save(self, module, folder):
        built = codegen.build(module, tvm.target.Target({"kind": "llvm", "opt-level": 1}))
        linking.save(built, folder, host_architecture())

    def load(self, folder):
        return executable.load(folder)


class Serialized(Unscheduled):
    """The scheduled kernels, with each thread's loop run in turn. Tensor cores have no such form."""

    def save(self, module, folder):
        for name, function in module.functions_items():
            if isinstance(function, tirx.PrimFunc):
                module[name] = function.with_attr("dlight.do_not_tensorize", True)
        module = schedules.schedule(module, codegen.target_for(self.arch))
        for name, function in module.functions_items():
            if isinstance(function, tirx.PrimFunc):
                module[name] = serial(function)
        super().save(module, folder)


def serial(function):
    def unbound(loop):
        return tirx.For(loop.loop_var, loop.min, loop.extent, tirx.ForKind.SERIAL, loop.body)

    return tvm_ffi.structural_map(function, (tirx.For, unbound))


@contextmanager
def rehearsal(kind=Unscheduled):
    """Within it, `device="cuda"` is the CPU."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(infopt.support.cuda, "device_arch", lambda: "sm_80")
        patch.setattr(ort_cuda, "Provider", partial(ort_cuda.Provider, "CPUExecutionProvider", "cpu"))
        patch.setattr(tvm_cuda, "Gpu", kind)
        patch.setattr(tvm_cuda.TvmCudaBackend, "fingerprint", lambda _: {"GPU": kind.__name__})
        yield


def load(folder, engine, **options):
    """`engine` is a backend's name, alone for the CPU."""
    backend, _, device = engine.partition(" ")
    with rehearsal() if device == "rehearsed" else nullcontext():
        return infopt.load(folder, backend=backend, device="cuda" if device else "cpu", **options)
