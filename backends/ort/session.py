"""One graph with its inputs and outputs bound. The cache is bound as both, so the runtime writes it in place."""

import ctypes
import os
import weakref
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from numpy.typing import NDArray

from infopt.errors import ArtifactError

from .cache import DenseCache, host_binding
from .plan import PARTS, Graph, cache_name, state_name, static_name

Outputs = Mapping[str, tuple[tuple[int, ...], type]]
"""The shape and type of each."""


def session_options(threads: int) -> Any:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.enable_mem_pattern = False  # It keeps a plan for each set of shapes, and is no faster here.
    # Each session has its own threads. Left spinning after a run, they would take the CPUs from a drafter's.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    options.log_severity_level = 3
    return options


class Session(ABC):
    def __init__(self, session: Any, graph: Graph, cache: DenseCache) -> None:
        self._session, self._graph, self._cache = session, graph, cache
        self.inputs = {value.name for value in session.get_inputs()}
        self.state_sizes = graph.state_sizes
        self._arrays: dict[str, NDArray[Any]] = {}

    def array(self, name: str, shape: tuple[int, ...], dtype: type = np.int64) -> NDArray[Any]:
        """The array to fill for an input. It is kept while its shape holds, since binding is slow."""
        array = self._arrays.get(name)
        if array is None or array.shape != shape:
            self._arrays.pop(name, None)
            self._arrays[name] = array = self._new_array(name, shape, dtype)
        return array

    def _new_array(self, name: str, shape: tuple[int, ...], dtype: type) -> NDArray[Any]:
        return np.zeros(shape, dtype)

    def bind_states(self, states: Sequence[NDArray[Any]]) -> None:
        """Each recurrent layer's, as both an input and an output. They must outlive the run."""
        raise NotImplementedError

    def bind_static(self, parts: Sequence[NDArray[Any]]) -> None:
        """The keys and the values of one source, by head. They too must outlive the run."""
        raise NotImplementedError

    def _bind_cache(self, binding: Any, rows: range) -> None:
        for number, layer in enumerate(self._graph.writes):
            for part in PARTS:
                memory = self._cache.binding(layer, part, rows)
                binding.bind_input(cache_name("past", layer, part), *memory)
                binding.bind_output(cache_name("present", number, part), *memory)

    @abstractmethod
    def run(self, rows: range, outputs: Outputs, wanted: Sequence[str]) -> list[NDArray[Any]]:
        """Step over these `rows` of the cache. The `wanted` outputs are good until the next run."""


class Runtime:
    """Holds a graph's session on the CPU. A forked process has that but not its threads, so it opens another."""

    def __init__(self, path: Path, threads: int) -> None:
        self._path, self._threads, self._written = path, threads, path.stat().st_mtime_ns
        self._session = self._open()
        if threads > 1:
            _WITH_THREADS.add(self)

    def abandon(self) -> None:
        """The session is never freed, since that waits for its threads to end."""
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._session))
        self._session = None

    def session(self) -> Any:
        if self._session is None:
            if not self._path.is_file() or self._path.stat().st_mtime_ns != self._written:
                raise ArtifactError(f"A forked process must open {self._path} again, and it is gone or has changed.")
            self._session = self._open()
        return self._session

    def _open(self) -> Any:
        return onnxruntime.InferenceSession(self._path, session_options(self._threads), ["CPUExecutionProvider"])


class HostSession(Session):
    def __init__(self, folder: Path, graph: Graph, cache: DenseCache, threads: int) -> None:
        self._runtime = Runtime(folder / graph.file, threads)
        self._bind(graph, cache)

    def array(self, name: str, shape: tuple[int, ...], dtype: type = np.int64) -> NDArray[Any]:
        if self._runtime.session() is not self._session:
            self._bind(self._graph, self._cache)
        return super().array(name, shape, dtype)

    def _bind(self, graph: Graph, cache: DenseCache) -> None:
        super().__init__(session := self._runtime.session(), graph, cache)
        self._binding = session.io_binding()
        self._binders = dict.fromkeys(self.inputs, self._binding.bind_input)
        self._binders |= {value.name: self._binding.bind_output for value in session.get_outputs()}
        self._bound: tuple[object, range] | None = None

    def _new_array(self, name: str, shape: tuple[int, ...], dtype: type) -> NDArray[Any]:
        array = super()._new_array(name, shape, dtype)
        if name in self._binders:
            self._binders[name](name, *host_binding(array))
        return array

    def bind_states(self, states: Sequence[NDArray[Any]]) -> None:
        for number, state in enumerate(states):
            self._binding.bind_input(state_name("past", number), *host_binding(state))
            self._binding.bind_output(state_name("present", number), *host_binding(state))

    def bind_static(self, parts: Sequence[NDArray[Any]]) -> None:
        for first, stop in self._graph.static_heads:
            for part, array in zip(PARTS, parts, strict=True):
                self._binding.bind_input(static_name(first, part), *host_binding(array[first:stop]))

    def run(self, rows: range, outputs: Outputs, wanted: Sequence[str]) -> list[NDArray[Any]]:
        if not (self._bound and self._bound[0] is self._cache.arrays and self._bound[1] == rows):
            self._bound = None
            self._bind_cache(self._binding, rows)
            self._bound = (self._cache.arrays, rows)
        arrays = {name: self.array(name, *kind) for name, kind in outputs.items()}
        self._session.run_with_iobinding(self._binding)
        return [arrays[name] for name in wanted]


_WITH_THREADS = weakref.WeakSet[Runtime]()


def _after_fork() -> None:
    for runtime in _WITH_THREADS:
        runtime.abandon()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
