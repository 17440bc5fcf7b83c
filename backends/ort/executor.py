"""Runs an ONNX Runtime build. The cache is bound as both input and output, so the runtime writes it in place."""

from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from numpy.typing import NDArray

from infopt.runtime.executor import Executor, Floats, Integers, Placement, Result
from infopt.runtime.signature import Signature

from .cache import DenseCache
from .plan import Plan, bias_name, cache_name

_HIDDEN = -1e30
"""The bias of an entry that a token must not see."""


class _Session:
    def __init__(self, path: Path, layers: list[int], threads: int) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        options.enable_mem_pattern = False  # A pattern is for one set of shapes, and every step has new ones.
        options.log_severity_level = 3
        self._session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
        self._inputs = {value.name for value in self._session.get_inputs()}
        self._binding, self._layers = self._session.io_binding(), layers
        self._bound: tuple[object, slice] | None = None

    def bind_cache(self, arrays: dict[tuple[int, str], Floats], rows: slice) -> None:
        if self._bound and self._bound[0] is arrays and self._bound[1] == rows:
            return
        for (layer, part), array in arrays.items():
            if layer in self._layers:
                self._binding.bind_input(cache_name("past", layer, part), *_memory(array[rows]))
                self._binding.bind_output(cache_name("present", layer, part), *_memory(array[rows]))
        self._bound = (arrays, rows)

    def run(self, inputs: dict[str, NDArray[Any]], outputs: dict[str, NDArray[Any]]) -> None:
        for name in self._inputs & inputs.keys():
            self._binding.bind_input(name, *_memory(inputs[name]))
        for name, array in outputs.items():
            self._binding.bind_output(name, *_memory(array))
        self._session.run_with_iobinding(self._binding)


def _memory(array: NDArray[Any]) -> tuple[Any, ...]:
    return "cpu", 0, array.dtype.type, array.shape, array.ctypes.data


class OrtExecutor(Executor):
    def __init__(self, folder: Path, plan: Plan, signature: Signature, threads: int) -> None:
        super().__init__(signature)
        self._windows, self._cache = plan.windows, DenseCache(plan.layers)
        self._sessions = {
            name: _Session(folder / f"{number}.onnx", layers, threads)
            for number, (name, layers) in enumerate(plan.graph_layers.items())
        }

    def _run(self, graph: str, placements: list[Placement], top_k: int) -> Result:
        session, sizes = self._sessions[graph], self.signature.graphs[graph]
        starts = np.cumsum([0, *(len(placement.tokens) for placement in placements)])
        wanted = [
            start + index for start, placement in zip(starts, placements, strict=False) for index in placement.wanted
        ]
        inputs: dict[str, NDArray[Any]] = {
            "ids": np.concatenate([placement.tokens for placement in placements], dtype=np.int64),
            "positions": np.concatenate([placement.positions for placement in placements]),
            "wanted": np.array(wanted or [0], np.int64),  # Not every op takes an empty tensor.
            "k": np.array([max(top_k, 1)], np.int64),
        }
        if sizes.takes_states:
            states = [placement.states for placement in placements if placement.states is not None]
            inputs["states"] = np.concatenate(states, dtype=np.float32)
        if sizes.uses_cache:
            rows = [self._cache.reserve(placement.slot, len(placement.entry_positions)) for placement in placements]
            session.bind_cache(self._cache.arrays, slice(min(rows), max(rows) + 1))
            inputs |= self._batch(placements, [row - min(rows) for row in rows], starts)

        widths = {"hidden": sizes.hidden, "logits": sizes.logits, "top_logits": max(top_k, 1), "top_ids": max(top_k, 1)}
        outputs: dict[str, NDArray[Any]] = {
            name: np.empty((len(inputs["wanted"]), width), np.int64 if name == "top_ids" else np.float32)
            for name, width in widths.items()
        }
        session.run(inputs, outputs)
        names = ("hidden", "top_logits", "top_ids") if top_k else ("hidden", "logits")
        return Result(*(outputs[name][: len(wanted)] for name in names))

    def _batch(self, placements: list[Placement], rows: list[int], starts: Integers) -> dict[str, NDArray[Any]]:
        """The attention op's inputs. Rows of the cache that lie between the step's slots stay idle."""
        batch, step = max(rows) + 1, max(len(placement.tokens) for placement in placements)
        total = max(len(placement.entry_positions) for placement in placements)
        spread, positions = np.zeros((2, batch, step), np.int64)
        last_entries, counts = np.zeros((2, batch), np.int32)
        collect = np.empty((starts[-1], 2), np.int64)
        biases = {window: np.zeros((batch, 1, step, total), np.float32) for window in self._windows}
        for placement, row, start in zip(placements, rows, starts, strict=False):
            count, end = len(placement.tokens), len(placement.entry_positions)
            spread[row, :count], positions[row, :count] = np.arange(start, start + count), placement.positions
            collect[start : start + count, 0], collect[start : start + count, 1] = row, np.arange(count)
            last_entries[row], counts[row] = end - 1, count
            for window, bias in biases.items():
                _mask(bias[row, 0, :count, :end], placement, window)
        layout = {"spread": spread, "collect": collect, "position_ids": positions}
        lengths = {"seqlens_k": last_entries, "query_seqlens": counts}
        total_length = {"total_sequence_length": np.array([total], np.int32)}
        return layout | lengths | total_length | {bias_name(window): bias for window, bias in biases.items()}

    def _move(self, slot: int, sources: Integers, targets: Integers) -> None:
        self._cache.move(slot, sources, targets)

    def _truncate(self, slot: int, length: int) -> None:
        self._cache.truncate(slot, length)

    def _copy(self, source: int, target: int, length: int) -> None:
        self._cache.copy(source, target, length)


def _mask(bias: Floats, placement: Placement, window: int) -> None:
    """Hide what is off a token's path or out of its window. The op itself hides later entries."""
    if placement.paths is not None:
        bias[:, placement.cached :] = _HIDDEN
        for token, path in enumerate(placement.paths):
            bias[token, path] = 0
    if window:
        bias[placement.positions[:, None] - placement.entry_positions >= window] = _HIDDEN
