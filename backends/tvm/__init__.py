"""The TVM backend: a Relax function for each graph, over kernels that are generated for a CPU.

Running a build takes only TVM's runtime libraries. The modules that import TVM's compiler are imported to build.
"""

import logging
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from numpy.typing import NDArray

from infopt.artifact.tensors import map_tensors, write_tensors
from infopt.ir.signature import Signature
from infopt.runtime.backend import Backend, Sample
from infopt.runtime.encoding.executor import EncoderExecutor
from infopt.runtime.executor import Executor
from infopt.support.cpus import host_architecture
from infopt.support.progress import Progress

from . import executable, libraries
from .cpu import targets
from .cpu.encoder import TvmEncoder
from .cpu.executor import TvmExecutor
from .cpu.machine import Machine
from .cpu.plan import Plan
from .cpu.targets import Target
from .executable import PLAN

if TYPE_CHECKING:
    from infopt.ir import Program

_log = logging.getLogger("infopt")

_DERIVED = "derived.safetensors"


class TvmBackend(Backend):
    """With no `target`, it builds for this machine's very CPU."""

    name = "tvm"
    native_ops = frozenset({"two_stage_linear", "low_rank"})
    reads_every_encoding = runs_encoders = True

    def __init__(self, target: Target | None = None) -> None:
        self.target = target

    @property
    def label(self) -> str:
        return f"{self.name}-{self.target.name}" if self.target else self.name

    @property
    def architecture(self) -> str:
        return self.target.architecture if self.target else host_architecture()

    def fingerprint(self) -> dict[str, str]:
        cpu = self.target.name if self.target else targets.host_identity()
        system = sys.platform if self.architecture == host_architecture() else "linux"
        return {"TVM version": libraries.tvm_version(), "CPU": cpu, "system": system}

    def on_cuda(self, arch: str) -> Backend:
        from .cuda import TvmCudaBackend

        return TvmCudaBackend(arch)

    def for_cpus(self, names: Sequence[str]) -> list[Backend]:
        return [TvmBackend(target) for target in targets.named(list(names))]

    def common_cpus(self) -> list[str]:
        return [target.name for target in targets.common()]

    def copy_runtime(self, bundle: Path) -> None:
        from .bundling import copy_runtime

        copy_runtime(bundle, self.architecture)

    def substitutes(self) -> list[Backend]:
        return [TvmBackend(target) for target in targets.fitting()]

    def misfit(self, labels: Sequence[str]) -> str | None:
        built = [target for target in targets.TARGETS.values() if TvmBackend(target).label in labels]
        if not built or not all(target.missing() for target in built):
            return None
        has = "; ".join(f"{target.name}, for which this CPU lacks {', '.join(target.missing())}" for target in built)
        needs = f"This CPU needs --cpu {fitting[0].name}" if (fitting := targets.fitting()) else "No target fits it"
        return f"none of its builds fits this CPU. It has {has}. {needs}"

    def require_build_tools(self) -> None:
        if self.target:
            from .linking import require_linker

            require_linker(self.target.architecture)

    def build(self, program: "Program", folder: Path, sample: Sample, progress: Progress) -> None:
        from infopt.ir.decomposition import derived_tensors

        from .cpu.codegen import Cpu, compile_module
        from .cpu.kernels.isa import Isa, best_isa
        from .cpu.lower import lower
        from .linking import save

        cpu = Cpu.of(self.target) if self.target else Cpu.host()
        if type(isa := best_isa(cpu.enabled)) is Isa and not self.target:
            _log.warning("This CPU has neither AVX2 nor Arm's dot product, so it gets the slow portable kernels.")
        with progress.working(f"Building kernels for {self.target.name}" if self.target else "Building kernels"):
            module, plan = lower(program, isa)
            save(compile_module(module, cpu), folder, self.architecture)
            if derived := derived_tensors(program):
                write_tensors(folder / _DERIVED, derived)
            plan = plan.model_copy(update={"kernels": f"{isa.name}, built for {(self.target or cpu).name}"})
            (folder / PLAN).write_text(plan.model_dump_json(), encoding="utf-8")

    def kernels(self, folder: Path) -> str:
        return Plan.read(folder).kernels

    def mapped_files(self, folder: Path, weights: Path) -> list[Path]:
        return [weights, *folder.glob(_DERIVED)]

    def open(self, folder: Path, signature: Signature, tensors: Mapping[str, NDArray[Any]], threads: int) -> Executor:
        return TvmExecutor(_machine(folder, tensors, threads), signature)

    def open_encoder(
        self, folder: Path, signature: Signature, tensors: Mapping[str, NDArray[Any]], threads: int
    ) -> EncoderExecutor:
        return TvmEncoder(_machine(folder, tensors, threads), signature)


def _machine(folder: Path, tensors: Mapping[str, NDArray[Any]], threads: int) -> Machine:
    if (folder / _DERIVED).exists():
        tensors = {**tensors, **map_tensors(folder / _DERIVED)}
    return Machine(executable.load(folder), Plan.read(folder), tensors, threads)
