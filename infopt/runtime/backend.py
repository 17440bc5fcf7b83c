"""What a backend provides. A package adds one by naming its class in the entry point group `infopt.backends`."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from numpy.typing import NDArray

from infopt.errors import UnsupportedModelError, UsageError, unknown
from infopt.ir.signature import Signature
from infopt.runtime.encoding.executor import EncoderExecutor
from infopt.runtime.executor import Executor
from infopt.support import cuda, plugins
from infopt.support.cpus import host_architecture
from infopt.support.progress import Progress

if TYPE_CHECKING:
    from infopt.ir import Program

DEFAULT_BACKEND = "tvm"

Sample = Callable[[], list[list[int]]]
"""Gives sequences of token ids like those that the model will see."""


class Backend(ABC):
    """Creating one checks that its libraries are there. Only `build` may import torch."""

    name: ClassVar[str]
    device: ClassVar[str] = "cpu"
    native_ops: ClassVar[frozenset[str]] = frozenset()
    """The composite ops that it has kernels for, by name. It is given the decompositions of all others."""
    missing_ops: ClassVar[Mapping[str, str]] = {}
    """The primitives that it has no kernels for, by name, each with the kind of layer that needs it."""
    reads_every_encoding: ClassVar[bool] = False
    """Otherwise it is given only the plain integer encodings."""
    runs_encoders: ClassVar[bool] = False
    """If so, it implements `open_encoder`, and its executors hold static state."""
    others: Sequence["Backend"] = ()
    """Its counterparts for other CPUs, whose builds a compilation also writes."""

    @property
    def label(self) -> str:
        """Also the name of its build's folder."""
        return self.name if self.device == "cpu" else f"{self.name}-{self.device}"

    @property
    def architecture(self) -> str:
        """Of the CPUs that its builds run on."""
        return host_architecture()

    def cache_bits(self, asked: int) -> int:
        """Of a cached value, where the program allows so few."""
        return asked

    def on_cuda(self, arch: str) -> "Backend":
        """Its counterpart for a GPU of this architecture, which need not be present to `build`."""
        raise UsageError(f"The backend '{self.name}' does not support CUDA.")

    def for_cpus(self, names: Sequence[str]) -> list["Backend"]:
        """Its counterparts for these CPU targets, such as "x86-64-v3", none of which need be this machine."""
        raise UsageError("Only the backend 'tvm' on the CPU builds for CPU targets. The others' builds fit any CPU.")

    def common_cpus(self) -> list[str]:
        """The targets that serve this machine and most others of its architecture."""
        return []

    def copy_runtime(self, bundle: Path) -> None:
        """Add the libraries that `open` needs to a bundle, which has infopt's package at its top."""
        raise UsageError(f"The backend '{self.name}' cannot be bundled.")

    def substitutes(self) -> list["Backend"]:
        """Those of `for_cpus` whose builds run on this machine, the fastest first."""
        return []

    def misfit(self, labels: Sequence[str]) -> str | None:
        """If builds with these labels are all for CPUs other than this one, what they need and what it does."""
        return None

    def kernels(self, folder: Path) -> str:
        """Which kernels a build runs, for people."""
        return f"those of '{self.name}' for {self.device.upper()}"

    def mapped_files(self, folder: Path, weights: Path) -> list[Path]:
        """The files that an executor may still read after `open`, and that must not change under it."""
        return [weights, *filter(Path.is_file, folder.iterdir())]

    def require_kernels(self, program: "Program") -> None:
        if (program.is_encoder or program.encoder) and not self.runs_encoders:
            raise UnsupportedModelError(
                f"The backend '{self.name}' runs no encoders on {self.device.upper()}. Use the backend "
                f"'{DEFAULT_BACKEND}' on the device 'cpu'."
            )
        used = (getattr(node.target, "__name__", "") for graph in program.graphs.values() for node in graph.nodes)
        if layers := sorted({self.missing_ops[name] for name in used if name in self.missing_ops}):
            raise UnsupportedModelError(
                f"The backend '{self.name}' has no {self.device.upper()} kernels for this model's "
                f"{' and '.join(layers)}. Use the backend '{DEFAULT_BACKEND}'."
            )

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

    def open_encoder(
        self, folder: Path, signature: Signature, tensors: Mapping[str, NDArray[Any]], threads: int
    ) -> EncoderExecutor:
        """The same for an encoder."""
        raise NotImplementedError


def choose_backend(name: str, device: str, arch: str | None = None, cpus: Sequence[str] = ()) -> Backend:
    """One that can run here, unless `arch` names a GPU to build for.

    With `cpus`, an artifact that is written with it also gets a build for each of these CPU targets.
    """
    if device not in ("cpu", "cuda"):
        raise unknown("device", device, ["cpu", "cuda"])
    if arch is not None and device != "cuda":
        raise UsageError("arch names a GPU, so it needs the device 'cuda'.")
    backend: Backend = plugins.load("backend", DEFAULT_BACKEND if name == "auto" else name)()
    if device == "cuda":
        backend = backend.on_cuda(cuda.device_arch() if arch is None else cuda.checked_arch(arch))
    if cpus:
        backend.others = backend.for_cpus([cpus] if isinstance(cpus, str) else cpus)
    for other in backend.others:
        other.require_build_tools()
    if arch is None:
        backend.require_device()
    return backend
