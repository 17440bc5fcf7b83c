"""From Relax and TIR to machine code, with only the TVM passes that hand-scheduled kernels need.

TVM's default pipelines simplify and reassociate arithmetic. Leaving that out keeps each kernel's order of operations
as written, and makes a build several times quicker.
"""

from dataclasses import dataclass
from typing import Any

import tvm
from tvm import relax, tirx
from tvm.tirx import compilation_pipeline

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
        signed = (("+" if int(present) else "-") + str(feature) for feature, present in features.items())
        return cls(str(triple), str(name), tuple(sorted(signed)))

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
    passes = [
        relax.transform.LowerRuntimeBuiltin(),
        relax.transform.ComputePrimValue(),
        relax.transform.VMShapeLower(),
        relax.transform.AttachGlobalSymbol(),
    ]
    return relax.build(module, cpu.target, relax_pipeline=tvm.ir.transform.Sequential(passes), tir_pipeline=_PIPELINE)
