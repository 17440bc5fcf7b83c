"""What a backend provides. A package adds one by naming its class in the entry point group `infopt.backends`."""

import logging
import os
from abc import ABC, abstractmethod
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from numpy.typing import NDArray

from infopt import plugins
from infopt.errors import UsageError, unknown
from infopt.progress import Progress
from infopt.runtime.executor import Executor
from infopt.runtime.signature import Signature

if TYPE_CHECKING:
    from infopt.ir import Program

_log = logging.getLogger("infopt")

DEFAULT_BACKEND = "tvm"


class Backend(ABC):
    """Creating one checks that its libraries are there. Only `build` may import torch."""

    name: ClassVar[str]

    @abstractmethod
    def fingerprint(self) -> dict[str, str]:
        """All that a build depends on besides the program. A build with another fingerprint is made again."""

    @abstractmethod
    def build(self, program: "Program", folder: Path, progress: Progress) -> None:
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


def choose_backend(name: str, device: str) -> Backend:
    if device == "cuda":
        raise UsageError("This version of infopt has no CUDA backend. Use the device 'cpu'.")
    if device != "cpu":
        raise unknown("device", device, ["cpu", "cuda"])
    return plugins.load("backend", DEFAULT_BACKEND if name == "auto" else name)()
