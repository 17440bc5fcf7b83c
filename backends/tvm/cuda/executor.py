"""Runs a CUDA build: uploads a step's tables, calls the VM, and fetches only what was asked for."""

from collections.abc import Mapping, Sequence
from functools import cache, lru_cache, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from infopt.ir.signature import MAIN, Signature, Window
from infopt.runtime.executor import MAX_STEP_TOKENS, Integers, Placement, Result

from .. import ffi
from ..cache import PagedCache, PagedExecutor
from ..pages import PAGE, Pool
from .plan import MOVE, Column, Plan, Size

_KEPT_INPUTS = 64


class _Uploader:
    """Allocating on the device is slow, so each input's memory is kept for the next of its shape."""

    def __init__(self, device: ffi.Device) -> None:
        self.device = device
        self._memory = lru_cache(_KEPT_INPUTS)(lambda _, shape, dtype: ffi.Tensor.empty(shape, dtype, device))

    def __call__(self, name: object, array: NDArray[Any]) -> ffi.Tensor:
        return self._memory(name, array.shape, array.dtype.name).copy_from(array)


class _DeviceCache(PagedCache):
    def __init__(self, layers: list[Pool], move: ffi.Function, upload: _Uploader) -> None:
        self._mover, self._upload = move, upload
        super().__init__(layers)

    def _reallocated(self, capacity: int, kept: int) -> Any:
        return self._gathered(capacity, np.arange(kept * PAGE))

    def _copy_page(self, source: int, target: int) -> None:
        self._move(source * PAGE + np.arange(PAGE), target * PAGE + np.arange(PAGE))

    def _move(self, sources: Integers, targets: Integers) -> None:
        self._transfer(self.arrays, sources, self.arrays, targets)

    def _on_host(self, entries: Integers) -> tuple[Sequence[NDArray[Any]], Integers, Integers]:
        arrays = [array.numpy() for array in ffi.items(self._gathered(-(-len(entries) // PAGE), entries))]
        return arrays, *np.divmod(np.arange(len(entries)), PAGE)

    def _gathered(self, pages: int, entries: Integers) -> ffi.Object:
        """New arrays that start with these entries."""
        device = self._upload.device
        arrays = ffi.array(ffi.Tensor.empty((pages, *shape), kind, device) for shape, kind in self._page_arrays)
        self._transfer(self.arrays, entries, arrays, np.arange(len(entries)))
        return arrays

    def _transfer(self, old: Any, sources: Integers, new: Any, targets: Integers) -> None:
        """A piece at a time, which is safe because no entry moves forward within its slot."""
        for start in range(0, len(sources), MAX_STEP_TOKENS):
            piece = slice(start, start + MAX_STEP_TOKENS)
            self._mover(old, new, self._upload("sources", sources[piece]), self._upload("targets", targets[piece]))


class CudaExecutor(PagedExecutor):
    def __init__(
        self,
        module: ffi.Object,
        device: ffi.Device,
        plan: Plan,
        signature: Signature,
        tensors: Mapping[str, NDArray[Any]],
    ) -> None:
        self._plan, self._upload = plan, _Uploader(device)
        self._function = cache(partial(ffi.module_function, ffi.virtual_machine(module, device)))
        weights = (tensors[name] for name in plan.weights)
        self._weights = ffi.array(ffi.Tensor.empty(x.shape, x.dtype, device).copy_from(x) for x in weights)
        super().__init__(signature, _DeviceCache(plan.layers, self._function(MOVE), self._upload))

    def _run(self, graph: str, placements: list[Placement], top_k: int) -> Result:
        plan, sizes = self._plan, self.signature.graphs
        count = sum(len(placement.tokens) for placement in placements)
        tokens, states = np.zeros((count, len(Column)), np.int64), np.zeros((count, sizes[MAIN].hidden), np.float32)
        seen: dict[Window, list[Integers]] = {window: [] for window in plan.windows}
        wanted, start = list[int](), 0
        for placement in placements:
            own = tokens[span := slice(start, start + len(placement.tokens))]
            own[:, Column.ID], own[:, Column.POSITION] = placement.tokens, placement.positions
            own[placement.prompt :, Column.GENERATED] = 1
            own[:, Column.IS_LONG] = placement.is_long
            if placement.states is not None:
                states[span] = placement.states
            if sizes[graph].uses_cache:
                self._cache.reserve(placement.slot, placement.cached, length := len(placement.entry_positions))
                entries = self._cache.entries(placement.slot, np.arange(length))
                own[:, Column.ENTRY] = entries[placement.cached :]
                for window, lists in seen.items():
                    lists += _seen(placement, entries, window)
            wanted += [start + index for index in placement.wanted]
            start = span.stop

        inputs = [tokens, np.array(wanted or [0]), states, *(_padded(lists, count) for lists in seen.values())]
        step, rows = self._function(plan.step_name(graph, Size.of(count))), len(wanted)
        uploaded = (self._upload(*each) for each in enumerate(inputs))
        hidden, logits, *others = ffi.items(step(*uploaded, self._cache.arrays, self._weights))
        features = others[0].numpy() if others else None
        if not top_k:
            return Result(hidden.numpy()[:rows], logits.numpy()[:rows], features=features)
        top_logits, top_ids = (
            x.numpy()[:rows, :top_k] for x in ffi.items(self._function(plan.top_name(graph))(logits))
        )
        return Result(hidden.numpy()[:rows], top_logits, top_ids, features=features)


def _seen(placement: Placement, entries: Integers, window: Window) -> list[Integers]:
    """For each token, those of its slot's `entries` that it attends to."""
    if placement.paths is None:
        lists = [entries[: end + 1] for end in range(placement.cached, len(entries))]
    else:
        lists = [np.concatenate([entries[: placement.cached], entries[path]]) for path in placement.paths]
    return [x[old:] for x, old in zip(lists, placement.out_of_window(window), strict=True)] if window.size else lists


def _padded(lists: list[Integers], count: int) -> NDArray[np.int32]:
    """To a power of two, since the VM keeps scratch memory for each length that it meets."""
    longest = max([PAGE, *map(len, lists)])
    table = np.full((count, 1 << (longest - 1).bit_length()), -1, np.int32)
    for row, entries in zip(table, lists, strict=False):
        row[: len(entries)] = entries
    return table
