"""The TVM backend on CUDA.

`weights` repacks the matrices, `kernels` says what is computed, `lower` cuts that into launches, `schedules` maps each
onto the GPU's threads, and `codegen` compiles them. Before `schedules`, the module runs on a CPU as well.
"""

import logging
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from numpy.typing import NDArray

from infopt.artifact.tensors import map_tensors, write_tensors
from infopt.errors import DeviceError
from infopt.ir.signature import Signature
from infopt.runtime.backend import CPU_ONLY_OPS, Backend, Sample
from infopt.runtime.executor import Executor
from infopt.support.progress import Progress

from .. import libraries
from ..executable import PLAN
from .executor import CudaExecutor
from .gpu import Gpu
from .plan import Plan

if TYPE_CHECKING:
    from infopt.ir import Program

_log = logging.getLogger("infopt")

_WEIGHTS = "weights.safetensors"


class TvmCudaBackend(Backend):
    name, device = "tvm", "cuda"
    missing_ops = CPU_ONLY_OPS

    def __init__(self, arch: str) -> None:
        if int(arch.removeprefix("sm_")) < 80:  # Its tensor-core matmul needs more shared memory than those have.
            raise DeviceError(f"The backend 'tvm' needs a GPU of sm_80 or later, not {arch}. Use the backend 'ort'.")
        self.gpu = Gpu(arch)

    def cache_bits(self, asked: int) -> int:
        return max(asked, 16)

    def fingerprint(self) -> dict[str, str]:
        host = f"{self.architecture} {sys.platform}"
        return {"TVM version": libraries.tvm_version(), "GPU": self.gpu.arch, "CPU": host}

    def require_build_tools(self) -> None:
        self.gpu.require_compilers()

    def require_device(self) -> None:
        self.gpu.device()

    def build(self, program: "Program", folder: Path, sample: Sample, progress: Progress) -> None:
        from infopt.calibration.ranges import needing_float32, peaks
        from infopt.ir import ops
        from infopt.ir.analysis import sparse_after

        from .lower import lower
        from .weights import DeviceWeights

        self.require_build_tools()
        if any(node.kwargs["cache"] == "int8" for node in program.nodes(ops.attention)):
            _log.warning("The CUDA kernels have no 8-bit cache, so it is kept in float16.")
        if sparse_after(program):
            _log.warning("The CUDA kernels attend to every token, so 'sparse-attention' changes nothing there.")
        with progress.working("Building CUDA kernels"):
            weights = DeviceWeights(program)
            module, plan = lower(program, weights, needing_float32(program, peaks(program, sample())))
            write_tensors(folder / _WEIGHTS, weights.tensors)
            self.gpu.save(module, folder)
            (folder / PLAN).write_text(plan.model_dump_json(), encoding="utf-8")

    def copy_runtime(self, bundle: Path) -> None:
        from ..bundling import copy_runtime

        copy_runtime(bundle, self.architecture, self.device)

    def kernels(self, folder: Path) -> str:
        return f"CUDA, built for {self.gpu.arch}"

    def mapped_files(self, folder: Path, weights: Path) -> list[Path]:
        return []

    def open(self, folder: Path, signature: Signature, tensors: Mapping[str, NDArray[Any]], threads: int) -> Executor:
        plan = Plan.model_validate_json((folder / PLAN).read_bytes())
        device = self.gpu.device()
        return CudaExecutor(self.gpu.load(folder), device, plan, signature, map_tensors(folder / _WEIGHTS))
