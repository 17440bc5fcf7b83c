"""What a backend provides. A package adds one by naming its class in the entry point group `infopt.backends`."""

import logging
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from numpy.typing import NDArray

from infopt import cuda, plugins
from infopt.errors import UsageError, unknown
from infopt.progress import Progress
from infopt.runtime.executor import Executor
from infopt.runtime.signature import Signature

if TYPE_CHECKING:
    from infopt.ir import Program

_log = logging.getLogger("infopt")

DEFAULT_BACKEND = "tvm"

Sample = Callable[[], list[list[int]]]
"""Gives sequences of token ids like those that the model will see."""


class Backend(ABC):
    """Creating one checks that its libraries are there. Only `build` may import torch."""

    name: ClassVar[str]
    device: ClassVar[str] = "cpu"

    @property
    def label(self) -> str:
        """Also the name of its build's folder."""
        return self.name if self.device == "cpu" else f"{self.name}-{self.device}"

    def cache_bits(self, asked: int) -> int:
        """Of a cached value, where the program allows so few."""
        return asked

    def on_cuda(self, arch: str) -> "Backend":
        """Its counterpart for a GPU of this architecture, which need not be present to `build`."""
        raise UsageError(f"The backend '{self.name}' does not support CUDA.")

    def require_build_tools(self) -> None:  # noqa: B027
        """Raise `DeviceError` unless `build` can work on this machine. A compilation asks before its passes."""

    def require_device(self) -> None:  # noqa: B027
        """Raise `DeviceError` unless `open` can work on this machine."""

    @abstractmethod
    def fingerprint(self) -> dict[str, str]:
        """All that a build depends on besides the program. A build with another fingerprint is made again."""

    @abstractmethod
    def build(self, program: "Program", folder: Path, sample: Sample, progress: Progress) -> None:
        """Lower a fused program into the empty `folder`."""

    @abstractmethod
    def open(self, folder: Path, signature: Signature, tensors: Mapping[str, NDArray[Any]], threads: int) -> Executor:
        """Load what `build` wrote. `tensors` are the artifact's weights, mapped from disk."""


def usable_cpus() -> int:
    """The CPUs that this process's affinity lets it run on."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def choose_threads(threads: int | None) -> int:
    available = usable_cpus()
    if threads is not None and (not isinstance(threads, int) or threads < 1):
        raise UsageError(f"threads must be a whole number of 1 or more, not {threads!r}.")
    if threads and threads > available:
        _log.warning("Using %d threads, not %d: that is how many CPUs this process may run on.", available, threads)
    return min(threads or available, available)


def choose_backend(name: str, device: str, arch: str | None = None) -> Backend:
    """One that can run here, unless `arch` names a GPU to build for."""
    if device not in ("cpu", "cuda"):
        raise unknown("device", device, ["cpu", "cuda"])
    if arch is not None and device != "cuda":
        raise UsageError("arch names a GPU, so it needs the device 'cuda'.")
    backend: Backend = plugins.load("backend", DEFAULT_BACKEND if name == "auto" else name)()
    if arch is not None:
        return backend.on_cuda(cuda.checked_arch(arch))
    if device == "cuda":
        backend = backend.on_cuda(cuda.device_arch())
    backend.require_device()
    return backend
