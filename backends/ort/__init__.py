"""The ONNX Runtime backend: an ONNX graph of the runtime's own fused ops, with its weights as external data."""

import logging
import os
from collections.abc import Mapping
from pathlib import Path
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

from numpy.typing import NDArray

from infopt.errors import UsageError
from infopt.ir.signature import Signature
from infopt.runtime.backend import Backend, Sample
from infopt.runtime.encoding.executor import EncoderExecutor
from infopt.runtime.executor import Executor
from infopt.runtime.speculation.layers import LAYERS
from infopt.support.progress import Progress

from .plan import DATA, NATIVE_OPS, PLAN, Plan

if TYPE_CHECKING:
    from infopt.ir import Program

_log = logging.getLogger("infopt")

_OLDEST_VERSION = (1, 32)
"""Earlier versions' attention takes neither trees nor ragged batches."""


class OrtBackend(Backend):
    name = "ort"
    native_ops = frozenset({*NATIVE_OPS, "two_stage_linear"})
    runs_encoders = True

    def __init__(self) -> None:
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
        remedy = "In infopt's folder, run `pip install '.[cpu]'`, or '.[gpu]' for CUDA."
        try:
            import onnxruntime
        except ImportError:
            raise UsageError(f"The backend 'ort' needs ONNX Runtime, which is not installed. {remedy}") from None
        if tuple(int(part) for part in onnxruntime.__version__.split(".")[:2]) < _OLDEST_VERSION:
            raise UsageError(f"ONNX Runtime {onnxruntime.__version__} is too old for the backend 'ort'. {remedy}")

    def cache_bits(self, asked: int) -> int:
        return 32 if self.device == "cpu" else 16

    def fingerprint(self) -> dict[str, str]:
        return {}  # The runtime optimizes the graph for the machine as it loads it.

    def on_cuda(self, arch: str) -> Backend:
        return OrtCudaBackend()

    def build(self, program: "Program", folder: Path, sample: Sample, progress: Progress) -> None:
        from .formats import shortcomings

        for note in shortcomings(program):
            _log.warning(note)
        with progress.working("Writing the ONNX graph"):
            (folder / PLAN).write_text(self._lower(program, folder, sample).model_dump_json(), encoding="utf-8")

    def _lower(self, program: "Program", folder: Path, sample: Sample) -> Plan:
        from .lower import lower_for_cpu

        if LAYERS in program.graphs:
            _log.warning("ONNX Runtime keeps a second copy of the weights that 'draft-layers' reads. TVM shares them.")
        return lower_for_cpu(program, folder)

    def kernels(self, folder: Path) -> str:
        return f"ONNX Runtime's own, for {self.device.upper()}"

    def mapped_files(self, folder: Path, weights: Path) -> list[Path]:
        return [folder / DATA]

    def open(self, folder: Path, signature: Signature, tensors: Mapping[str, NDArray[Any]], threads: int) -> Executor:
        from .cache import HostCache
        from .executor import OrtExecutor
        from .session import HostSession
        from .static import DenseStatic

        plan = Plan.model_validate_json((folder / PLAN).read_bytes())
        cache = HostCache(plan.layers)
        sessions = {name: HostSession(folder, graph, cache, threads) for name, graph in plan.graphs.items()}
        return OrtExecutor(signature, plan.windows, cache, sessions, DenseStatic(plan.static) if plan.static else None)

    def open_encoder(
        self, folder: Path, signature: Signature, tensors: Mapping[str, NDArray[Any]], threads: int
    ) -> EncoderExecutor:
        from .encoder import OrtEncoder

        return OrtEncoder(folder, threads)


class OrtCudaBackend(OrtBackend):
    """Its graphs are the same for every architecture."""

    device = "cuda"
    native_ops, runs_encoders = frozenset(NATIVE_OPS), False
    missing_ops = MappingProxyType(
        dict.fromkeys(["expert_linear", "expert_rows", "mix", "take", "top_k"], "routed experts")
        | dict.fromkeys(["causal_conv", "linear_attention"], "recurrent layers")
    )

    def __init__(self) -> None:
        super().__init__()
        from .cuda import Provider

        self.provider = Provider()

    def require_device(self) -> None:
        self.provider.require()

    def _lower(self, program: "Program", folder: Path, sample: Sample) -> Plan:
        from .lower import lower_for_cuda

        return lower_for_cuda(program, folder, sample())

    def open(self, folder: Path, signature: Signature, tensors: Mapping[str, NDArray[Any]], threads: int) -> Executor:
        from .cuda import CudaExecutor

        plan = Plan.model_validate_json((folder / PLAN).read_bytes())
        return CudaExecutor(folder, plan, signature, threads, self.provider)
