"""Runs a CUDA build. A step is one CUDA graph: the tables go up, the kernels run, and the results come down."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from infopt.ir.signature import EXACT_HEAD, MAIN, Signature
from infopt.runtime.executor import MAX_STEP_TOKENS, MAX_TOP_K, Floats, Placement, Result

from ..cache import PagedExecutor
from . import driver
from .cache import DeviceCache, DeviceStates
from .device import Device
from .plan import Address, Plan, Region
from .tables import Tables

_CACHE_SHARE = 0.75
"""Of the GPU's free memory. The rest is for the cache's last growth, a draft model's cache, graphs and other users."""


class _Shape(NamedTuple):
    """All that a step's launches and copies depend on."""

    graph: str
    tokens: int
    rows: int
    spans: int
    k: int


class CudaExecutor(PagedExecutor):
    def __init__(self, cubin: bytes, plan: Plan, signature: Signature, tensors: Mapping[str, NDArray[Any]]) -> None:
        self._plan, self._device = plan, Device(cubin, plan, tensors)
        cache = DeviceCache(self._device, plan, signature.max_context + MAX_STEP_TOKENS)
        super().__init__(signature, cache, DeviceStates(self._device))
        self._tables = Tables(self._device, cache, signature, plan.windows)
        self.has_two_stage_head = EXACT_HEAD in plan.graphs
        self._graphs = signature.graphs | {EXACT_HEAD: signature.graphs[MAIN]}
        hidden = MAX_STEP_TOKENS * max(each.hidden for each in self._graphs.values())
        logits = MAX_STEP_TOKENS * max(each.logits for each in self._graphs.values())
        self._hidden, self._logits, self._features = (
            driver.pinned(self._device.gpu, (x,), np.float32) for x in (hidden, logits, hidden)
        )
        self._top = self._device.mirrored(Region.TOP, (MAX_STEP_TOKENS, MAX_TOP_K, 2), np.int32)

    def default_cache_memory(self) -> int:
        return int(_CACHE_SHARE * self._device.gpu.memory().free)

    def _run(self, graph: str, placements: list[Placement], top_k: int) -> Result:
        tokens, rows = sum(len(x.tokens) for x in placements), sum(len(x.wanted) for x in placements)
        self._tables.write(placements, tokens, self._graphs[graph].uses_cache)
        hidden, logits, *features = self._step(_Shape(graph, tokens, rows, len(placements), top_k))
        kept = features[0].copy() if features else None
        if not top_k:
            return Result(hidden.copy(), logits.copy(), features=kept)
        top = self._top[:rows, :top_k]
        return Result(hidden.copy(), top[..., 0].view(np.float32).copy(), top[..., 1].astype(int), features=kept)

    def _exact_logits(self, hidden: Floats) -> Floats:
        self._tables.states[0] = hidden
        return self._step(_Shape(EXACT_HEAD, 1, 1, 0, 0))[1][0].copy()

    def _step(self, shape: _Shape) -> list[Floats]:
        """Views of the graph's outputs. With a `k`, the logits are not fetched."""
        device, plan, sizes = self._device, self._plan.graphs[shape.graph], self._graphs[shape.graph]
        outputs = [
            _rows(self._hidden, shape.rows, sizes.hidden),
            _rows(self._logits, 0 if shape.k else shape.rows, sizes.logits),
        ]
        if len(plan.outputs) > len(outputs):
            outputs.append(_rows(self._features, shape.tokens, sizes.hidden))

        def enqueue() -> None:
            has_states = sizes.takes_states or shape.graph == EXACT_HEAD
            self._tables.upload(shape.tokens, shape.spans, has_states, bool(self.recurrent) and shape.graph == MAIN)
            counts: Any = shape._asdict()
            device.launch([*plan.launches, *(plan.top_k if shape.k else ())], counts)
            for array, source in zip(outputs, plan.outputs, strict=True):
                device.download(array, source)
            device.download(self._top[: shape.rows if shape.k else 0], Address(Region.TOP))

        device.run(shape, enqueue)
        return outputs


def _rows(memory: Floats, count: int, width: int) -> Floats:
    return memory[: count * width].reshape(count, width)
