"""Runs what is built for CUDA on the CPU, through the executors that would run it on a GPU."""

from contextlib import contextmanager, nullcontext
from functools import partial

import pytest
from infopt.backends.ort import cuda as ort_cuda
from infopt.backends.tvm.cuda import TvmCudaBackend, codegen

import infopt.support.cuda
from tests.backends.cuda import emulator

TVM_ENGINES = ["tvm rehearsed", pytest.param("tvm cuda", marks=pytest.mark.gpu)]
CUDA_ENGINES = [*TVM_ENGINES, "ort rehearsed", pytest.param("ort cuda", marks=pytest.mark.gpu)]


@contextmanager
def rehearsal():
    """Within it, `device="cuda"` is the CPU. A model that was opened there stays there."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(infopt.support.cuda, "load_driver", lambda: emulator.DRIVER)
        patch.setattr(ort_cuda, "Provider", partial(ort_cuda.Provider, "CPUExecutionProvider", "cpu"))
        patch.setattr(codegen, "compile_source", emulator.compile_source)
        patch.setattr(codegen, "require_compilers", lambda: None)
        patch.setattr(TvmCudaBackend, "fingerprint", lambda _: {"GPU": "emulated"})
        yield


def load(folder, engine, **options):
    """`engine` is a backend's name, alone for the CPU."""
    backend, _, device = engine.partition(" ")
    with rehearsal() if device == "rehearsed" else nullcontext():
        return infopt.load(folder, backend=backend, device="cuda" if device else "cpu", **options)
