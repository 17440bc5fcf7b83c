"""Runs a TVM build: writes a step into the plan's input tensors, calls the VM once, and copies the results out."""

import operator

import numpy as np

from infopt.ir.signature import EXACT_HEAD, MAIN, Signature
from infopt.runtime.executor import Floats, Placement, Result
from infopt.runtime.state.recurrent import Recurrence
from infopt.runtime.state.static import StaticStates

from .. import ffi
from ..cache import PagedExecutor
from ..updates import updates
from .cache import HostCache
from .machine import Machine, for_vm
from .plan import Place
from .static import PagedStatic

_MOST_ROOM = 8 * 2**30


class TvmExecutor(PagedExecutor):
    _cache: HostCache

    def __init__(self, machine: Machine, signature: Signature) -> None:
        super().__init__(signature, HostCache(machine.plan.pools))
        self._machine, self._plan, self._arrays = machine, machine.plan, machine.arrays
        self.has_two_stage_head = EXACT_HEAD in self._plan.outputs
        self._static = (pool := self._plan.static_pool) and PagedStatic(machine, pool, self._cache_tensors)
        if self._static and signature.encoder:
            self.static = StaticStates(signature.encoder, self._static)
        self._caches = [self._cache, self._static.cache] if self._static else [self._cache]
        self._bind_caches()

    def expect_cache(self, size: int) -> None:
        for cache in self._caches:
            cache.room = min(2 * size, _MOST_ROOM)  # The last doubling may pass the size.

    def _run(self, graph: str, placements: list[Placement], top_k: int) -> Result:
        io, arrays, sizes = self._plan.io, self._arrays, self.signature.graphs[graph]
        tokens = rows = pages = listed = arrays[io.expert_bytes][0] = 0
        for number, placement in enumerate(placements):
            span = slice(tokens, tokens + len(placement.tokens))
            arrays[io.ids][span, 0] = placement.tokens
            arrays[io.positions][span, 0] = placement.positions
            arrays[io.adapter][span] = placement.adapter
            arrays[io.wanted][rows : rows + len(placement.wanted), 0] = [tokens + index for index in placement.wanted]
            if placement.states is not None:
                arrays[io.states][span, : placement.states.shape[1]] = placement.states
            if sizes.is_sparse:
                arrays[io.generated][span] = 1
                arrays[io.generated][tokens : tokens + placement.prompt] = 0
            if self.signature.rope_switch:
                arrays[io.is_long][span] = placement.is_long
            if placement.recurrence:
                listed = self._describe_recurrence(placement.recurrence, number, tokens, listed)
            if sizes.uses_cache:
                pages += self._describe_cache(placement, span, pages)
            tokens, rows = span.stop, rows + len(placement.wanted)
        if self._static:
            self._static.describe(placements)

        self._machine.run(graph, self._cache_tensors(), tokens, rows, len(placements), top_k)

        outputs = self._plan.outputs[graph]
        hidden = arrays[outputs.hidden][:rows, : sizes.hidden].copy()
        expert_bytes = int(arrays[io.expert_bytes][0]) or None
        features = None if outputs.features is None else arrays[outputs.features][:tokens, : sizes.hidden].copy()
        if not top_k:
            logits = arrays[outputs.logits][:rows, : sizes.logits].copy()
            return Result(hidden, logits, None, expert_bytes, features=features)
        top_logits, top_ids = (arrays[index][:rows, :top_k] for index in (io.top_logits, io.top_ids))
        return Result(hidden, top_logits.copy(), top_ids.astype(int), expert_bytes, features=features)

    def _exact_logits(self, hidden: Floats) -> Floats:
        self._arrays[self._plan.io.states][0, : len(hidden)] = hidden
        self._machine.run(EXACT_HEAD, self._cache_tensors(), 1, 1, 1, 0)
        return self._arrays[self._plan.outputs[EXACT_HEAD].logits][0, : self.signature.graphs[MAIN].logits].copy()

    def _describe_recurrence(self, recurrence: Recurrence, span: int, first_token: int, first: int) -> int:
        """List a span's updates from `first` on, and return where they stop."""
        io, stop = self._plan.io, first + len(recurrence.parents)
        self._arrays[io.spans][span] = recurrence.state.ctypes.data, first, stop
        self._arrays[io.updates][first:stop] = list(updates(recurrence, first_token, lambda row: row.ctypes.data))
        return stop

    def _describe_cache(self, placement: Placement, span: slice, first_page: int) -> int:
        """Tell the attention kernel what each token of a span writes and sees. Returns the pages listed."""
        io, arrays, end = self._plan.io, self._arrays, len(placement.entry_positions)
        table = self._cache.reserve(placement.slot, placement.cached, end)
        arrays[io.pages][first_page : first_page + len(table)] = table
        places, entries = arrays[io.places][span], np.arange(placement.cached, end)
        places[:, Place.TABLE], places[:, Place.ENTRY] = first_page, entries
        if placement.paths is None:
            places[:, Place.RUN] = places[:, Place.LENGTH] = entries + 1
        else:
            places[:, Place.RUN] = placement.cached
            places[:, Place.LENGTH] = [placement.cached + len(path) for path in placement.paths]
            for token, path in enumerate(placement.paths, span.start):
                arrays[io.paths][token, : len(path)] = path
        for window, index in io.too_old:
            if window.size:
                arrays[index][span] = placement.out_of_window(window)
        return len(table)

    def _cache_tensors(self) -> ffi.Object:
        if any(map(operator.is_not, self._bound[0], [cache.arrays for cache in self._caches])):
            self._bind_caches()
        return self._bound[1]

    def _bind_caches(self) -> None:
        lists = [cache.arrays for cache in self._caches]
        self._bound = lists, for_vm([array for arrays in lists for array in arrays])

    def _truncate(self, slot: int, length: int) -> None:
        super()._truncate(slot, length)
        self._cache_tensors()  # Lets go of the old arrays, if the cache shrank.
