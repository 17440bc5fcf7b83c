"""The TVM backend on CUDA.

To build, `selection` chooses among the `kernels`, `fusion` joins row ops, `lower` lists the launches in a `plan`,
`codegen` compiles the kernels and `weights` repacks the matrices. The `executor` then needs only NVIDIA's driver.
"""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from numpy.typing import NDArray

from infopt.artifact.tensors import map_tensors, write_tensors
from infopt.errors import DeviceError
from infopt.ir.signature import Signature
from infopt.runtime.backend import Backend, Sample
from infopt.runtime.executor import Executor
from infopt.support.progress import Progress

from .. import libraries
from ..executable import PLAN
from .executor import CudaExecutor
from .plan import CUBIN, Plan
from .tuning import Tuning

if TYPE_CHECKING:
    from infopt.ir import Program

_log = logging.getLogger("infopt")

_WEIGHTS = "weights.safetensors"


class TvmCudaBackend(Backend):
    name, device = "tvm", "cuda"
    native_ops = frozenset({"two_stage_linear"})
    reads_every_encoding = True

    def __init__(self, arch: str) -> None:
        if int(arch.removeprefix("sm_")) < 80:  # Those lack the tensor cores' product of 16 terms.
            raise DeviceError(f"The backend 'tvm' needs a GPU of sm_80 or later, not {arch}. Use the backend 'ort'.")
        self.arch = arch

    def cache_bits(self, asked: int) -> int:
        return min(asked, 16)

    def fingerprint(self) -> dict[str, str]:
        return {"TVM version": libraries.tvm_version(), "GPU": self.arch}

    def require_build_tools(self) -> None:
        from . import codegen

        codegen.require_compilers()

    def build(self, program: "Program", folder: Path, sample: Sample, progress: Progress) -> None:
        from infopt.calibration.ranges import peaks
        from infopt.ir import ops
        from infopt.ir.exact_head import with_exact_head

        from . import codegen
        from .lower import lower
        from .weights import repack

        self.require_build_tools()
        if any(program.nodes(ops.sparsify)):
            _log.warning("The CUDA kernels read every weight, so 'sparsify' costs its quality and is no faster there.")
        with progress.working("Building CUDA kernels"):
            program = with_exact_head(program)
            functions, plan = lower(program, peaks(program, sample()), Tuning.nearest(self.arch))
            codegen.compile_source(codegen.cuda_source(functions), self.arch, folder / CUBIN)
            write_tensors(folder / _WEIGHTS, repack(program.weights, plan.matrices, plan.vectors))
            (folder / PLAN).write_text(plan.model_dump_json(exclude_defaults=True), encoding="utf-8")

    def copy_runtime(self, bundle: Path) -> None:
        """For the builds for CPUs that the bundle may also have."""
        from ..bundling import copy_runtime

        copy_runtime(bundle, self.architecture)

    def kernels(self, folder: Path) -> str:
        return f"CUDA, built for {self.arch}"

    def mapped_files(self, folder: Path, weights: Path) -> list[Path]:
        return []

    def open(self, folder: Path, signature: Signature, tensors: Mapping[str, NDArray[Any]], threads: int) -> Executor:
        plan = Plan.model_validate_json((folder / PLAN).read_bytes())
        return CudaExecutor((folder / CUBIN).read_bytes(), plan, signature, map_tensors(folder / _WEIGHTS))
