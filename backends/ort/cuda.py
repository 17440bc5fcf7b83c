"""Runs a build on the CUDA provider. Weights, cache and logits stay on the device, and small steps replay as graphs."""

import contextlib
import io
import logging
import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from numpy.typing import NDArray

from infopt.errors import first_line
from infopt.ir.signature import Signature
from infopt.runtime.executor import MAX_STEP_TOKENS, Floats, Integers, Placement, Result
from infopt.support.cuda import Gpu, cannot_start

from .cache import Binding, DenseCache
from .executor import OrtExecutor
from .plan import DATA, MOVER, Graph, Layer, Plan, cache_name
from .session import Outputs, Session, session_options

_log = logging.getLogger("infopt")

_HOST_INPUTS = ("k", "total_sequence_length")
"""The runtime reads these on the host, so a captured graph keeps the values that they had."""
_CAPTURED_TOKENS = 16
"""A longer step spends too little of its time on launches."""
_MOST_CAPTURES = 256
"""For one session, which keeps them for as long as it lives."""
_NOT_CAPTURED = -1
_KEPT_BINDINGS = 8
"""Of steps that are not captured. Each holds its outputs, which may be the logits of 256 tokens."""
_CACHE_SHARE = 0.2
"""Of the GPU's free memory. Rows and lengths are both rounded up to powers of two, so it may take four times that."""


@dataclass(frozen=True)
class Provider:
    name: str = "CUDAExecutionProvider"
    device: str = "cuda"

    def require(self) -> None:
        if self.name not in onnxruntime.get_available_providers():
            raise cannot_start(
                "this ONNX Runtime is the CPU build. Run `pip uninstall onnxruntime`, "
                "then `pip install '.[gpu]'` in infopt's folder"
            )
        with contextlib.redirect_stdout(io.StringIO()) as report:  # It prints what it cannot find, and goes on.
            onnxruntime.preload_dlls()
        try:
            self.upload(np.zeros(1, np.float32))
        except RuntimeError as error:
            cause = first_line(RuntimeError(report.getvalue() or error)).rstrip(".")
            raise cannot_start(f"{cause}. Run `pip install '.[gpu]'` in infopt's folder") from error

    def upload(self, array: NDArray[Any]) -> Any:
        return onnxruntime.OrtValue.ortvalue_from_numpy(array, self.device, 0)

    def empty(self, shape: tuple[int, ...], dtype: type) -> Any:
        return onnxruntime.OrtValue.ortvalue_from_shape_and_type(shape, dtype, self.device, 0)

    def session(self, path: Path, options: Any, captures: bool) -> Any:
        settings = {"enable_cuda_graph": int(captures), "enable_skip_layer_norm_strict_mode": 1, "use_tf32": 0}
        session = onnxruntime.InferenceSession(path, options, [self.name], [settings], enable_fallback=0)
        if self.name not in session.get_providers():
            raise cannot_start("ONNX Runtime could not create its CUDA provider, for the reason that it logged above")
        return session


class DeviceCache(DenseCache):
    shrinks = False  # Captured graphs hold its addresses, and would have to be made again for every long sequence.
    dtype = np.float16

    def __init__(self, layers: dict[int, Layer], provider: Provider, mover: Any) -> None:
        self._provider, self._mover = provider, mover
        self._bound: tuple[dict, dict, Any] | None = None
        super().__init__(layers)

    def binding(self, layer: int, part: str, rows: range) -> Binding:
        array = self.arrays[layer, part]
        inner = array.shape()[1:]
        start = array.data_ptr() + rows.start * math.prod(inner) * np.float16().itemsize
        return self._provider.device, 0, np.float16, (len(rows), *inner), start

    def _zeros(self, shape: tuple[int, ...]) -> Any:
        return self._provider.upload(np.zeros(shape, np.float16))  # Attention may multiply unused entries by zero.

    def _on_host(self, array: Any) -> Floats:
        return array.numpy().astype(np.float32)

    def _transfer(
        self, old: dict, old_row: int, sources: Integers | slice, new: dict, new_row: int, targets: Integers | slice
    ) -> None:
        """A piece at a time, which is safe because no entry moves forward."""
        if isinstance(sources, slice) or isinstance(targets, slice):
            sources = targets = np.r_[sources]
        binding = self._bind(old, new)
        for start in range(0, len(sources), MAX_STEP_TOKENS):
            piece = slice(start, start + MAX_STEP_TOKENS)
            for heads in {layer.kv_heads for layer in self.layers.values()}:
                binding.bind_cpu_input(f"sources.{heads}", _lines(old, old_row, heads, sources[piece]))
                binding.bind_cpu_input(f"targets.{heads}", _lines(new, new_row, heads, targets[piece])[:, None])
            self._mover.run_with_iobinding(binding)

    def _bind(self, old: dict, new: dict) -> Any:
        if not (self._bound and self._bound[0] is old and self._bound[1] is new):
            binding = self._mover.io_binding()
            for key in new:
                binding.bind_input(cache_name("source", *key), *self._as_lines(old[key]))
                binding.bind_input(cache_name("past", *key), *self._as_lines(new[key]))
                binding.bind_output(cache_name("present", *key), *self._as_lines(new[key]))
            self._bound = (old, new, binding) if old is new else None
            return binding
        return self._bound[2]

    def _as_lines(self, array: Any) -> Binding:
        *outer, size = array.shape()
        return self._provider.device, 0, np.float16, (math.prod(outer), size), array.data_ptr()


def _lines(arrays: dict, row: int, heads: int, entries: Integers) -> Integers:
    capacity = next(iter(arrays.values())).shape()[2]
    return ((row * heads + np.arange(heads))[:, None] * capacity + entries).ravel()


@dataclass(frozen=True)
class _BoundStep:
    """Memory on the device for steps of one shape."""

    binding: Any
    values: dict[str, Any]
    options: Any


class DeviceSession(Session):
    def __init__(self, start: Callable[[], Any], graph: Graph, cache: DenseCache, provider: Provider) -> None:
        super().__init__(start(), graph, cache)
        self._start, self._provider, self._captures = start, provider, 0
        self._steps: dict[tuple, _BoundStep] = {}
        self._uncaptured: dict[tuple, _BoundStep] = {}
        """The least lately used comes first."""
        self._cache_size = (cache.rows, cache.capacity)

    def run(self, rows: range, outputs: Outputs, wanted: Sequence[str]) -> list[NDArray[Any]]:
        inputs = {name: array for name, array in self._arrays.items() if name in self.inputs}
        if self._graph.layers and self._cache_size != (size := (self._cache.rows, self._cache.capacity)):
            self._steps, self._uncaptured, self._cache_size = {}, {}, size
            if self._captures > _MOST_CAPTURES // 2:  # They are of no more use, and only go with their session.
                self._session, self._captures = self._start(), 0
        key = (rows, *(array.item() if name in _HOST_INPUTS else array.shape for name, array in sorted(inputs.items())))
        step = self._steps.get(key) or self._uncaptured.pop(key, None) or self._new_step(key, rows, inputs, outputs)
        if key not in self._steps:
            self._uncaptured = dict([*self._uncaptured.items(), (key, step)][-_KEPT_BINDINGS:])
        for name, array in inputs.items():
            step.values[name].update_inplace(array)
        step.binding.synchronize_inputs()  # A copy from the host may return before it has landed.
        self._session.run_with_iobinding(step.binding, step.options)
        return [step.values[name].numpy() for name in wanted]

    def _new_step(self, key: tuple, rows: range, inputs: dict[str, NDArray[Any]], outputs: Outputs) -> _BoundStep:
        step = _BoundStep(self._session.io_binding(), {}, onnxruntime.RunOptions())
        for name, array in inputs.items():
            on_host = onnxruntime.OrtValue.ortvalue_from_numpy(array.copy()) if name in _HOST_INPUTS else None
            step.values[name] = on_host or self._provider.empty(array.shape, array.dtype.type)
            step.binding.bind_ortvalue_input(name, step.values[name])
        for name, kind in outputs.items():
            step.values[name] = self._provider.empty(*kind)
            step.binding.bind_ortvalue_output(name, step.values[name])
        self._bind_cache(step.binding, rows)

        number = _NOT_CAPTURED
        if len(self._arrays["ids"]) <= _CAPTURED_TOKENS and self._captures < _MOST_CAPTURES:
            self._steps[key], number = step, self._captures
            self._captures += 1
            if self._captures == _MOST_CAPTURES:
                _log.warning("Steps of %d shapes have been captured. Those of any other will be slower.", number + 1)
        step.options.add_run_config_entry("gpu_graph_id", str(number))
        return step


class CudaExecutor(OrtExecutor):
    _bias_type = np.float16

    def __init__(self, folder: Path, plan: Plan, signature: Signature, threads: int, provider: Provider) -> None:
        data = np.memmap(folder / DATA, mode="c")
        arrays = {name: np.ndarray(each.shape, each.dtype, data, each.offset) for name, each in plan.weights.items()}
        self._owners = {name: provider.upload(array) for name, array in arrays.items()}
        # Sessions share an initializer only if it does not own its memory, so each is passed through DLPack.
        self._weights = {name: onnxruntime.OrtValue.from_dlpack(owner) for name, owner in self._owners.items()}
        mover = provider.session(folder / MOVER, session_options(threads), captures=False) if plan.layers else None
        cache = DeviceCache(plan.layers, provider, mover)

        def start(graph: Graph) -> DeviceSession:
            options = session_options(threads)
            for name, value in self._weights.items():
                options.add_initializer(name, value)
            return DeviceSession(partial(provider.session, folder / graph.file, options, True), graph, cache, provider)

        super().__init__(signature, plan.windows, cache, {name: start(graph) for name, graph in plan.graphs.items()})
        self._plain = {name: start(graph) for name, graph in plan.plain_graphs.items()}
        self._gpu, self._thread = Gpu(), ThreadPoolExecutor(1, "infopt-cuda")

    def default_cache_memory(self) -> int:
        return int(_CACHE_SHARE * self._gpu.memory().free)

    def _run(self, graph: str, placements: list[Placement], top_k: int) -> Result:
        """A captured graph belongs to the thread that made it."""
        step = self._thread.submit(super()._run, graph, placements, top_k)
        try:
            return step.result()
        finally:
            step.exception()  # After Ctrl-C the cache is not to be touched until the step is over.

    def _session(self, graph: str, placements: list[Placement]) -> Session:
        """Without a bias, a window counts entries. That is right for a chain whose positions have no gaps."""
        has_windows = any(window.size for window in self._windows)
        is_plain = all(
            each.paths is None
            and (not has_windows or each.positions[-1] - each.entry_positions[0] < len(each.entry_positions))
            for each in placements
        )
        return self._plain[graph] if is_plain and graph in self._plain else self._sessions[graph]

    def _total(self, longest: int) -> int:
        """Each value is another graph to capture."""
        return max(1 << (longest - 1).bit_length(), MAX_STEP_TOKENS)
