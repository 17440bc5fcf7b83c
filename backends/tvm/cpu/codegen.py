"""From Relax and TIR to machine code, with only the TVM passes that hand-scheduled kernels need.

TVM's default pipelines simplify and reassociate arithmetic. Leaving that out keeps each kernel's order of operations
as written, and makes a build several times quicker.
"""

from dataclasses import dataclass
from typing import Any

import tvm
from tvm import relax, tirx
from tvm.tirx import compilation_pipeline

from infopt.support.cpus import host_architecture

from .kernels.threads import pool_functions
from .targets import Target, host_features

_PIPELINE = "infopt"


@dataclass(frozen=True)
class Cpu:
    """A target in LLVM's terms."""

    triple: str
    name: str
    features: tuple[str, ...]
    """Each with "+" or "-". A virtual machine may lack some that its CPU's name implies."""

    @classmethod
    def host(cls) -> "Cpu":
        triple, name, features = (
            tvm.get_global_func(f"tvm.codegen.llvm.{query}")()
            for query in ("GetProcessTriple", "GetHostCPUName", "GetHostCPUFeatures")
        )
        present = {str(feature): bool(int(has)) for feature, has in features.items()}
        present |= dict.fromkeys(host_features(), True)
        return cls(str(triple), str(name), tuple(sorted("-+"[has] + feature for feature, has in present.items())))

    @classmethod
    def of(cls, target: Target) -> "Cpu":
        """Under this machine's system if it has the target's architecture, and otherwise under Linux."""
        is_foreign = target.architecture != host_architecture()
        triple = f"{target.architecture}-unknown-linux-gnu" if is_foreign else cls.host().triple
        return cls(triple, target.llvm_cpu, tuple(f"+{feature}" for feature in target.features))

    @property
    def enabled(self) -> set[str]:
        return {feature[1:] for feature in self.features if feature.startswith("+")}

    @property
    def target(self) -> tvm.target.Target:
        machine = {"mtriple": self.triple, "mcpu": self.name, "mattr": self.features}
        # The kernels are unrolled as far as the registers allow. At level 3 LLVM unrolls them further, and they spill.
        return tvm.target.Target({"kind": "llvm", **machine, "opt-level": 2})


def _kernel_pipeline() -> tuple[Any, ...]:
    passes = [tirx.transform.FlattenBuffer(), tirx.transform.AnnotateEntryFunc(), tirx.transform.MakePackedAPI()]
    finish = (compilation_pipeline.finalize_host_passes, compilation_pipeline.finalize_device_passes)
    return tvm.ir.transform.Sequential(passes), *finish


tirx.register_tir_pipeline(_PIPELINE, _kernel_pipeline)


def compile_kernel(kernel: tirx.PrimFunc, cpu: Cpu) -> tvm.runtime.Module:
    """A module with this one function, named "main"."""
    return tirx.build(kernel.with_attr("global_symbol", "main"), target=cpu.target, pipeline=_PIPELINE)


def compile_module(module: tvm.IRModule, cpu: Cpu) -> tvm.runtime.Executable:
    """With the thread pool linked in."""
    module = module.clone()
    module.update(tvm.IRModule(pool_functions(cpu.triple)))
    passes = [
        relax.transform.LowerRuntimeBuiltin(),
        relax.transform.ComputePrimValue(),
        relax.transform.VMShapeLower(),
        relax.transform.AttachGlobalSymbol(),
    ]
    return relax.build(module, cpu.target, relax_pipeline=tvm.ir.transform.Sequential(passes), tir_pipeline=_PIPELINE)
