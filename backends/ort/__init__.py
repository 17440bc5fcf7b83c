"""The ONNX Runtime backend: an ONNX graph of the runtime's own fused ops, with its weights as external data."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from numpy.typing import NDArray

from infopt.backend import Backend
from infopt.errors import UsageError
from infopt.progress import Progress
from infopt.runtime.executor import Executor
from infopt.runtime.signature import Signature

from .plan import Plan

if TYPE_CHECKING:
    from infopt.ir import Program

_PLAN = "plan.json"
_OLDEST_VERSION = (1, 32)
"""Earlier versions' attention takes neither trees nor ragged batches."""


class OrtBackend(Backend):
    name = "ort"

    def __init__(self) -> None:
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
        remedy = "Run `pip install 'infopt[cpu]'`."
        try:
            import onnxruntime
        except ImportError:
            raise UsageError(f"The backend 'ort' needs ONNX Runtime, which is not installed. {remedy}") from None
        if tuple(int(part) for part in onnxruntime.__version__.split(".")[:2]) < _OLDEST_VERSION:
            raise UsageError(f"ONNX Runtime {onnxruntime.__version__} is too old for the backend 'ort'. {remedy}")

    def fingerprint(self) -> dict[str, str]:
        return {}  # The runtime optimizes the graph for the machine as it loads it.

    def build(self, program: "Program", folder: Path, progress: Progress) -> None:
        from .lower import lower
        from .weights import mention_shortcomings

        mention_shortcomings(program)
        with progress.working("Writing the ONNX graph"):
            (folder / _PLAN).write_text(lower(program, folder).model_dump_json(), encoding="utf-8")

    def open(self, folder: Path, signature: Signature, tensors: Mapping[str, NDArray[Any]], threads: int) -> Executor:
        from .executor import OrtExecutor

        return OrtExecutor(folder, Plan.model_validate_json((folder / _PLAN).read_bytes()), signature, threads)
