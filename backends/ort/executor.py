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

_TOTAL_STEP = 32
"""Divides every capacity of the cache."""
_HIDDEN = -1e30
"""The bias of an entry that a token must not see."""


class _Session:
    def __init__(self, path: Path, layers: list[int], threads: int) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        options.enable_mem_pattern = False  # It keeps a plan for each set of shapes, and is no faster here.
        # Each session has its own threads. Left spinning after a run, they would take the CPUs from a drafter's.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        options.log_severity_level = 3
        self._session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
        self._binding, self._layers = self._session.io_binding(), layers
        self._binders = {value.name: self._binding.bind_input for value in self._session.get_inputs()}
        self._binders |= {value.name: self._binding.bind_output for value in self._session.get_outputs()}
        self._arrays: dict[str, NDArray[Any]] = {}
        self._bound: tuple[object, slice] | None = None

    def bind_cache(self, arrays: dict[tuple[int, str], Floats], rows: slice) -> None:
        if self._bound and self._bound[0] is arrays and self._bound[1] == rows:
            return
        self._bound = None
        for (layer, part), array in arrays.items():
            if layer in self._layers:
                self._binding.bind_input(cache_name("past", layer, part), *_memory(array[rows]))
                self._binding.bind_output(cache_name("present", layer, part), *_memory(array[rows]))
        self._bound = (arrays, rows)

    def array(self, name: str, shape: tuple[int, ...], dtype: type = np.int64) -> NDArray[Any]:
        """The array bound to an input or output. It is kept while its shape holds, since binding is slow."""
        array = self._arrays.get(name)
        if array is None or array.shape != shape:
            self._arrays.pop(name, None)
            array = np.zeros(shape, dtype)
            if name in self._binders:
                self._binders[name](name, *_memory(array))
            self._arrays[name] = array
        return array

    def run(self) -> None:
        self._session.run_with_iobinding(self._binding)


def _memory(array: NDArray[Any]) -> tuple[Any, ...]:
    return "cpu", 0, array.dtype.type, array.shape, array.__array_interface__["data"][0]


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
        tokens, rows = sum(len(each.tokens) for each in placements), sum(len(each.wanted) for each in placements)
        some_rows, k = max(rows, 1), max(top_k, 1)  # Not every op takes an empty tensor.
        ids, positions = session.array("ids", (tokens,)), session.array("positions", (tokens,))
        spans: list[slice] = []
        wanted: list[int] = []
        for placement in placements:
            span = slice(start := spans[-1].stop if spans else 0, start + len(placement.tokens))
            spans.append(span)
            ids[span], positions[span] = placement.tokens, placement.positions
            wanted += [start + index for index in placement.wanted]
            if sizes.is_sparse:
                generated = session.array("generated", (tokens, 1), np.float32)[span]
                generated[: placement.prompt], generated[placement.prompt :] = 0, 1
            if placement.states is not None:
                session.array("states", (tokens, placement.states.shape[1]), np.float32)[span] = placement.states
        session.array("wanted", (some_rows,))[:] = wanted or 0
        session.array("k", (1,))[0] = k
        if sizes.uses_cache:
            self._describe_batch(session, placements, spans)

        hidden = session.array("hidden", (some_rows, sizes.hidden), np.float32)
        logits = session.array("logits", (some_rows, sizes.logits), np.float32)
        top = session.array("top_logits", (some_rows, k), np.float32), session.array("top_ids", (some_rows, k))
        session.run()
        return Result(*(array[:rows].copy() for array in ((hidden, *top) if top_k else (hidden, logits))))

    def _describe_batch(self, session: _Session, placements: list[Placement], spans: list[slice]) -> None:
        """Fill the attention op's inputs. Rows of the cache that lie between the step's slots stay idle."""
        rows = [self._cache.reserve(placement.slot, len(placement.entry_positions)) for placement in placements]
        session.bind_cache(self._cache.arrays, slice(min(rows), max(rows) + 1))
        batch, step = max(rows) + 1 - min(rows), max(len(placement.tokens) for placement in placements)
        # An upper bound will do, and one that seldom changes saves binding the biases again.
        total = -(-max(len(placement.entry_positions) for placement in placements) // _TOTAL_STEP) * _TOTAL_STEP
        session.array("total_sequence_length", (1,), np.int32)[0] = total
        spread, positions = (session.array(name, (batch, step)) for name in ("spread", "position_ids"))
        last_entries, counts = (session.array(name, (batch,), np.int32) for name in ("seqlens_k", "query_seqlens"))
        collect = session.array("collect", (spans[-1].stop, 2))
        biases = {size: session.array(bias_name(size), (batch, 1, step, total), np.float32) for size in self._windows}
        for stale in (*biases.values(), *((spread, positions, last_entries, counts) if batch > 1 else ())):
            stale.fill(0)
        for placement, cache_row, span in zip(placements, rows, spans, strict=True):
            row, count, end = cache_row - min(rows), len(placement.tokens), len(placement.entry_positions)
            spread[row, :count], positions[row, :count] = range(span.start, span.stop), placement.positions
            collect[span, 0], collect[span, 1] = row, range(count)
            last_entries[row], counts[row] = end - 1, count
            for window, bias in biases.items():
                _mask(bias[row, 0, :count, :end], placement, window)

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
        bias[np.array(placement.positions)[:, None] - placement.entry_positions >= window] = _HIDDEN
