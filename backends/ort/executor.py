"""Runs an ONNX Runtime build: describes a step in the graph's inputs."""

import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from infopt.ir.signature import EXACT_HEAD, MAIN, GraphSignature, Signature, Window
from infopt.runtime.executor import Executor, Floats, Integers, Placement, Result
from infopt.runtime.state.static import StaticStates

from .cache import DenseCache
from .plan import bias_name
from .runs import Runs
from .session import Session
from .static import DenseStatic

_TOTAL_STEP = 32
"""Divides every capacity of the cache."""
_HIDDEN = {2: -6e4, 4: -1e30}
"""The bias of an entry that a token must not see, by the size of its type."""


class OrtExecutor(Executor):
    _bias_type: type = np.float32

    def __init__(
        self,
        signature: Signature,
        windows: list[Window],
        cache: DenseCache,
        sessions: Mapping[str, Session],
        static: DenseStatic | None = None,
    ) -> None:
        super().__init__(signature, cache.entry_bytes)
        self._windows, self._cache, self._sessions = windows, cache, sessions
        self.has_two_stage_head = EXACT_HEAD in sessions
        self._static = static
        if static and signature.encoder:
            self.static = StaticStates(signature.encoder, static)

    def _session(self, graph: str, placements: list[Placement]) -> Session:
        return self._sessions[graph]

    def _total(self, longest: int) -> int:
        """An upper bound will do for the longest row, and one that seldom changes saves binding the biases again."""
        return -(-longest // _TOTAL_STEP) * _TOTAL_STEP

    def _run(self, graph: str, placements: list[Placement], top_k: int) -> Result:
        groups = itertools.groupby(placements, lambda placement: placement.static)
        first, *rest = results = [self._of_one_source(graph, [*each], top_k) for _, each in groups]
        if not rest:
            return first
        hidden, logits = np.concatenate([x.hidden for x in results]), np.concatenate([x.logits for x in results])
        return Result(hidden, logits, np.concatenate([x.token_ids for x in results]) if top_k else None)

    def _of_one_source(self, graph: str, placements: list[Placement], top_k: int) -> Result:
        session, sizes = self._session(graph, placements), self.signature.graphs[graph]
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
            if self.signature.rope_switch:
                session.array("is_long", (tokens, 1), np.float32)[span] = placement.is_long
            if "adapter" in session.inputs:
                session.array("adapter", (tokens, 1), np.float32)[span] = placement.adapter
            if placement.states is not None:
                session.array("states", (tokens, placement.states.shape[1]), np.float32)[span] = placement.states
        session.array("wanted", (some_rows,))[:] = wanted or 0
        session.array("k", (1,))[0] = k
        batch = self._describe_batch(session, placements, spans) if sizes.uses_cache else range(0)
        recurrences = [placement.recurrence for placement in placements if placement.recurrence]
        runs = Runs(session, recurrences, tokens) if recurrences else None
        if self._static and (place := placements[0].static):
            session.bind_static(self._static.parts[place.number])

        outputs = _outputs(sizes, some_rows, k)
        names = ["hidden", "top_logits", "top_ids"] if top_k else ["hidden", "logits"]
        if sizes.has_features:
            outputs["features"] = ((tokens, sizes.hidden), np.float32)
            names.append("features")
        results = session.run(batch, outputs, names)
        features = results.pop().copy() if sizes.has_features else None
        if runs:
            runs.finish()
        hidden, logits, *token_ids = (array[:rows].copy() for array in results)
        return Result(hidden, logits, token_ids[0] if token_ids else None, features=features)

    def _exact_logits(self, hidden: Floats) -> Floats:
        session = self._sessions[EXACT_HEAD]
        session.array("states", (1, len(hidden)), np.float32)[0], session.array("k", (1,))[0] = hidden, 1
        return session.run(range(0), _outputs(self.signature.graphs[MAIN], 1, 1), ["logits"])[0][0].copy()

    def _describe_batch(self, session: Session, placements: list[Placement], spans: list[slice]) -> range:
        """Fill the attention op's inputs, and return its rows of the cache. Those between the step's slots are idle.

        The op may write a whole padded step after the entries of any row, so each needs its true length and that room.
        """
        own = [self._cache.reserve(placement.slot, len(placement.entry_positions)) for placement in placements]
        rows, step = range(min(own), max(own) + 1), max(len(placement.tokens) for placement in placements)
        batch, lengths, counts = len(rows), [self._cache.lengths.get(row, 1) for row in rows], [0] * len(rows)
        for row, placement in zip(own, placements, strict=True):
            counts[row - rows.start] = len(placement.tokens)
        self._cache.make_room(max(length - count for length, count in zip(lengths, counts, strict=True)) + step)
        session.array("total_sequence_length", (1,), np.int32)[0] = total = self._total(max(lengths))
        session.array("seqlens_k", (batch,), np.int32)[:] = [length - 1 for length in lengths]
        session.array("query_seqlens", (batch,), np.int32)[:] = counts

        spread, positions = (session.array(name, (batch, step)) for name in ("spread", "position_ids"))
        collect = session.array("collect", (spans[-1].stop, 2))
        windows = [window for window in self._windows if bias_name(window) in session.inputs]
        biases = {each: session.array(bias_name(each), (batch, 1, step, total), self._bias_type) for each in windows}
        distances = session.array("distances", (batch, step, total)) if "distances" in session.inputs else None
        for stale in (*biases.values(), *((spread, positions) if batch > 1 else ())):
            stale.fill(0)
        for placement, cache_row, span in zip(placements, own, spans, strict=True):
            row, count = cache_row - rows.start, len(placement.tokens)
            spread[row, :count], positions[row, :count] = range(span.start, span.stop), placement.positions
            collect[span, 0], collect[span, 1] = row, range(count)
            for window, bias in biases.items():
                _mask(bias[row, 0, :count, : lengths[row]], placement, window)
            if distances is not None:
                distances[row, :count, : lengths[row]] = np.subtract.outer(
                    placement.positions, placement.entry_positions
                )
        return rows

    def _move(self, slot: int, sources: Integers, targets: Integers) -> None:
        self._cache.move(slot, sources, targets)

    def _truncate(self, slot: int, length: int) -> None:
        self._cache.truncate(slot, length)

    def _clear(self) -> None:
        self._cache.clear()

    def _copy(self, source: int, target: int, length: int) -> None:
        self._cache.copy(source, target, length)

    def _read(self, slot: int, entries: Integers) -> list[Floats]:
        return self._cache.read(slot, entries)


def _outputs(sizes: GraphSignature, rows: int, k: int) -> dict[str, Any]:
    return {
        "hidden": ((rows, sizes.hidden), np.float32),
        "logits": ((rows, sizes.logits), np.float32),
        "top_logits": ((rows, k), np.float32),
        "top_ids": ((rows, k), np.int64),
    }


def _mask(bias: NDArray[Any], placement: Placement, window: Window) -> None:
    """Hide what is off a token's path or out of its window. The op itself hides later entries."""
    if placement.paths is not None:
        bias[:, placement.cached :] = _HIDDEN[bias.itemsize]
        for token, path in enumerate(placement.paths):
            bias[token, path] = 0
    if window.size:
        is_too_old = placement.entry_positions < window.first_seen(np.array(placement.positions)[:, None])
        bias[is_too_old] = _HIDDEN[bias.itemsize]
