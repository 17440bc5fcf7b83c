"""The one contract between the runtime and a backend, for prompt chunks, decoding, token trees and batches.

Each sequence lives in a numbered slot, whose cache is a list of entries. A step appends one entry for each token it
is given. A token sees every entry from before the step, its ancestors within the step, and itself.

A recurrent state cannot be cut like that list. A slot that has one goes back only over its drafts, or to a snapshot.

The slot of an encoder-decoder also has a source, all of whose static state each token sees.
"""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import ClassVar, TypeVar

import numpy as np
from numpy.typing import NDArray

from infopt.errors import NumericalError, UsageError, unknown
from infopt.ir.signature import MAIN, Signature, Window
from infopt.runtime.mapped_file import MappedFile
from infopt.runtime.state.recurrent import Recurrence, RecurrentStates, StateMemory
from infopt.runtime.state.static import SourceSequence, StaticPlace, StaticStates

MAX_STEP_TOKENS = 256
MAX_TOP_K = 64
NO_ADAPTER = 0
"""Adapters are numbered from 1."""

T = TypeVar("T")
Floats = NDArray[np.float32]
Integers = NDArray[np.int64]


@dataclass(frozen=True)
class Span:
    """One sequence's tokens in a step."""

    slot: int
    tokens: Sequence[int]
    wanted: Sequence[int] = (-1,)
    """The tokens to return results for, as Python indexes. The default is the last."""
    parents: Sequence[int] | None = None
    """Each token's parent as an index into `tokens`, or -1 for a root. The default is a chain."""
    positions: Sequence[int] | None = None
    """These must rise along every path. The default is one past the parent's, or past the last cached entry's."""
    states: Floats | None = None
    """A row of hidden states for each token, for a graph that takes them."""
    prompt: int = 0
    """How many of the first tokens belong to a prompt. A sparse graph computes those densely."""
    drafts: int | None = None
    """How many of the sequence's last tokens may yet be taken back. By default, all of a tree and none of a chain."""
    rewinds: int | None = None
    """For a draft graph with cache layers of its own. The span starts so many entries before the slot's end, and writes
    over those. The slot keeps its length."""


@dataclass(frozen=True)
class Result:
    """A row for each wanted token, span after span."""

    hidden: Floats
    logits: Floats
    """Over the whole vocabulary, or the `top_k` greatest in falling order."""
    token_ids: Integers | None = None
    """With `top_k`, the tokens that `logits` belong to."""
    expert_bytes: int | None = None
    """Of the experts that the step read, if the backend counts them."""
    exact_logits: Callable[[Floats], Floats] | None = None
    """After a two-stage head, which is exact only for the likeliest tokens: exact logits for a row of `hidden`."""
    features: Floats | None = None
    """If the graph gives them: what a draft head attends to, with a row for every token, wanted or not."""

    def split(self, spans: Sequence[Span]) -> list["Result"]:
        """Into one for each of the step's spans."""
        rows, tokens = _slices(len(span.wanted) for span in spans), _slices(len(span.tokens) for span in spans)
        return list(map(self._part, rows, tokens))

    def _part(self, rows: slice, tokens: slice) -> "Result":
        ids = None if self.token_ids is None else self.token_ids[rows]
        features = None if self.features is None else self.features[tokens]
        return Result(self.hidden[rows], self.logits[rows], ids, None, self.exact_logits, features)


def _slices(counts: Iterable[int]) -> Iterator[slice]:
    return itertools.starmap(slice, itertools.pairwise(itertools.accumulate(counts, initial=0)))


@dataclass(frozen=True)
class Placement:
    """A span with its defaults filled in, and where it goes in the cache."""

    slot: int
    cached: int
    """The slot's length before the step, and so the entry of the span's first token."""
    tokens: Sequence[int]
    positions: list[int]
    wanted: list[int]
    entry_positions: Integers
    """The position of every entry in the slot, the new ones included."""
    paths: list[list[int]] | None
    """For each token of a tree, the new entries from its root to itself. None for a chain."""
    states: Floats | None
    prompt: int
    is_long: bool = False
    """Whether its sequence is past the signature's `rope_switch`."""
    recurrence: Recurrence | None = None
    adapter: int = NO_ADAPTER
    static: StaticPlace | None = None

    def out_of_window(self, window: Window | int) -> Integers:
        """For each token, how many of the entries on its path, cached ones first, are too old for `window`."""
        oldest = (Window(window) if isinstance(window, int) else window).first_seen(np.array(self.positions))
        if self.paths is None:
            return np.searchsorted(self.entry_positions, oldest)
        in_step = [(self.entry_positions[path] < limit).sum() for path, limit in zip(self.paths, oldest, strict=True)]
        return np.searchsorted(self.entry_positions[: self.cached], oldest) + in_step


_NO_ENTRIES = np.zeros(0, np.int64)


class Executor(ABC):
    """Checks requests and keeps the books. A backend supplies the arithmetic and the cache's memory.

    One thread at a time may use an executor.
    """

    shares_prefixes: ClassVar[bool] = False
    """Whether a copied prefix takes no memory until it is changed."""
    has_two_stage_head = False
    """If so, it implements `_exact_logits`."""
    static: StaticStates | None = None
    """A backend sets it for a signature that has an encoder."""

    def __init__(self, signature: Signature, entry_bytes: int, states: StateMemory | None = None) -> None:
        self.signature, self.entry_bytes = signature, entry_bytes
        self._positions: dict[int, Integers] = {}
        self._long_slots: set[int] = set()
        self._adapters: dict[int, int] = {}
        self.recurrent = RecurrentStates(signature.recurrent, states) if signature.recurrent.size else None
        self.mapped_files: Sequence[MappedFile] = ()
        """Those that its steps read from disk."""

    def length(self, slot: int) -> int:
        return len(self._positions.get(slot, _NO_ENTRIES))

    def position(self, slot: int) -> int:
        """That of the slot's next token, which is its length unless entries have been evicted."""
        return int(self._positions[slot][-1]) + 1 if slot in self._positions else 0

    def default_cache_memory(self) -> int | None:
        """The bytes that the cache may take unless the user says otherwise, if its device has memory of its own."""
        return None

    def expect_cache(self, size: int) -> None:  # noqa: B027
        """A hint: the cache will be kept to about this many bytes."""

    def held_entries(self) -> int:
        """How many take up memory, in all slots together."""
        return sum(map(len, self._positions.values()))

    def held_bytes(self) -> int:
        states = (each.held_bytes() for each in (self.recurrent, self.static) if each)
        return self.held_entries() * self.entry_bytes + sum(states)

    @property
    def state_bytes(self) -> int:
        """What a sequence takes besides its entries."""
        return 4 * self.signature.recurrent.size

    @property
    def fixed_bytes(self) -> int:
        """The same with the longest source, which sequences may share."""
        return self.state_bytes + (self.static.most_bytes if self.static else 0)

    def reachable(self, slot: int, length: int) -> int:
        """The most entries, up to `length`, that the slot can go back to."""
        length = min(length, self.length(slot))
        return self.recurrent.reachable(slot, length) if self.recurrent else length

    def expect(self, slot: int, length: int) -> int:
        """Say how long the slot's sequence is, before reading it. Returns how far its positions may then go.

        With LongRoPE every entry depends on which side of the switch that length is, so crossing it empties the slot.
        """
        limits = self.signature
        if not self.suits(slot, length):
            self.keep(slot, ())
            self._long_slots ^= {slot}
        return limits.max_context if slot in self._long_slots else limits.rope_switch or limits.max_context

    def suits(self, slot: int, length: int) -> bool:
        """Whether the slot's entries are what a sequence of this length would make of the same tokens."""
        return (slot in self._long_slots) == self.signature.is_long(length)

    def adapter(self, slot: int) -> int:
        return self._adapters.get(slot, NO_ADAPTER)

    def set_adapter(self, slot: int, adapter: int) -> None:
        """For the slot's steps from now on. Every entry depends on the adapter, so a change empties the slot."""
        if adapter != self.adapter(slot):
            self.keep(slot, ())
            self._adapters[slot] = adapter

    def source(self, slot: int) -> SourceSequence | None:
        return self.static.sources.get(slot) if self.static else None

    def set_source(self, slot: int, source: SourceSequence | None) -> None:
        """As `set_adapter`, for an encoder-decoder. A slot holds on to its source's state until it is given another."""
        if self.static and source != self.source(slot):
            self.keep(slot, ())
            self.static.assign(slot, source)

    def step(self, spans: Sequence[Span], top_k: int = 0, graph: str = MAIN) -> Result:
        """Run `graph` on `spans`. After a tree, `keep` one path of it before the slot's next step."""
        if graph not in self.signature.graphs:
            raise unknown("graph", graph, self.signature.graphs)
        if not 0 < sum(len(span.tokens) for span in spans) <= MAX_STEP_TOKENS:
            raise UsageError(f"A step takes 1 to {MAX_STEP_TOKENS} tokens.")
        if len({span.slot for span in spans}) < len(spans):
            raise UsageError("A step takes each slot at most once.")
        if not 0 <= top_k <= MAX_TOP_K:
            raise UsageError(f"A step's top_k is 0 to {MAX_TOP_K}, not {top_k}.")
        placements = [self._place(span, graph) for span in spans]
        if self.static:
            places = self.static.places([span.slot for span in spans])
            placements = [replace(each, static=place) for each, place in zip(placements, places, strict=True)]
        caching = placements if self.signature.graphs[graph].uses_cache else []
        try:
            if self.recurrent and graph == MAIN:
                placements = list(map(self._with_recurrence, spans, placements))
            result = self._guarded(self._run, graph, placements, min(top_k, self.signature.graphs[graph].logits))
            # Rounding to int8 may turn a NaN into a number, so the hidden states are checked as well.
            if not (np.isfinite(result.hidden).all() and np.isfinite(result.logits).all()):
                raise NumericalError("The model computed NaN or infinite logits. Its weights or activations overflow.")
        except Exception:  # An interrupt may have cut off the bookkeeping itself, which only `clear` mends.
            for placement in caching:
                self._truncate(placement.slot, self.length(placement.slot))
                if self.recurrent and graph == MAIN:  # Its state may be half written.
                    self.truncate(placement.slot, self.recurrent.discard(placement.slot))
            raise
        for span, placement in zip(spans, caching, strict=False):
            if span.rewinds is None:
                self._positions[span.slot] = placement.entry_positions
            else:
                self._truncate(span.slot, self.length(span.slot))
        if self.has_two_stage_head and not top_k and graph == MAIN:
            return replace(result, exact_logits=partial(self._guarded, self._exact_logits))
        return result

    def keep(self, slot: int, entries: Sequence[int] | Integers) -> None:
        """Keep only these entries, in rising order: an accepted path, a truncation or an eviction.

        They keep their positions. Keeping none frees the slot.
        """
        kept, length = np.asarray(entries, np.int64), self.length(slot)
        if len(kept) and (kept[0] < 0 or kept[-1] >= length or (np.diff(kept) <= 0).any()):
            raise UsageError(f"The entries to keep must rise, and lie among the slot's {length}.")
        if len(kept) == length:
            return
        moved = np.flatnonzero(kept != np.arange(len(kept)))
        if self.recurrent:
            self.recurrent.keep(slot, int(moved[0]) if len(moved) else len(kept), kept[moved].tolist())
        positions = self._positions.pop(slot)[kept]
        if len(moved):
            self._move(slot, kept[moved], moved)
        self._truncate(slot, len(kept))
        if len(kept):
            self._positions[slot] = positions

    def truncate(self, slot: int, length: int) -> None:
        """Keep the first `length` entries, or as many of them as are `reachable`."""
        if (length := self.reachable(slot, length)) <= 0:
            self.keep(slot, ())
        elif length < self.length(slot):
            if self.recurrent:
                self.recurrent.keep(slot, length)
            self._positions[slot] = self._positions[slot][:length]
            self._truncate(slot, length)

    def clear(self) -> None:
        """Free every slot, even if an interrupt cut off an earlier call at any line."""
        self._clear()
        self._positions = {}
        if self.static:
            self.static.clear()
        self.recurrent = self.recurrent and RecurrentStates(self.signature.recurrent, self.recurrent.memory)

    def copy_prefix(self, source: int, target: int, length: int) -> None:
        """Make `target` hold the first `length` entries of `source`, and nothing else."""
        if source == target or target < 0 or length < 0 or length != self.reachable(source, length):
            raise UsageError(f"Cannot copy {length} of slot {source}'s {self.length(source)} entries to slot {target}.")
        self.keep(target, ())
        if length:
            self.set_adapter(target, self.adapter(source))
            self.set_source(target, self.source(source))
            self._copy(source, target, length)
            if self.recurrent:
                self.recurrent.copy(source, target, length)
            self._long_slots = (
                self._long_slots | {target} if source in self._long_slots else self._long_slots - {target}
            )
            self._positions[target] = self._positions[source][:length]

    def read(self, slot: int, start: int, stop: int) -> list[Floats]:
        """Keys, then values, of each group of heads: `[entries, heads, head_size]`."""
        if not 0 <= start < stop <= self.length(slot):
            raise UsageError(f"Cannot read entries {start} to {stop} of slot {slot}'s {self.length(slot)}.")
        return self._read(slot, np.arange(start, stop))

    def _guarded(self, function: Callable[..., T], *arguments: object) -> T:
        run = partial(function, *arguments)
        for file in self.mapped_files:
            run = partial(file.guard, run)
        return run()

    def _place(self, span: Span, graph: str) -> Placement:
        count, limits, takes = len(span.tokens), self.signature, self.signature.graphs[graph]
        before = self._positions.get(span.slot, _NO_ENTRIES) if takes.uses_cache else _NO_ENTRIES
        if span.rewinds is not None:
            if graph == MAIN or not 0 <= span.rewinds <= len(before):
                raise UsageError(
                    f"Only a draft graph may rewind, and by no more than its slot's {len(before)} entries."
                )
            before = before[: len(before) - span.rewinds]
        if not count or span.slot < 0:
            raise UsageError("A span needs a token, and a slot of 0 or more.")
        if min(span.tokens) < 0 or max(span.tokens) >= limits.vocabulary:
            raise UsageError(f"Token ids must lie between 0 and {limits.vocabulary - 1}.")
        if len(span.wanted) > count or not all(-count <= index < count for index in span.wanted):
            raise UsageError(f"A span's wanted rows must lie among its {count} tokens.")
        if getattr(span.states, "shape", None) != ((count, limits.graphs[MAIN].hidden) if takes.takes_states else None):
            raise UsageError(f"Graph '{graph}' takes {'a row of' if takes.takes_states else 'no'} states per token.")
        if len(before) + count > limits.max_context + MAX_STEP_TOKENS:
            raise UsageError(f"Slot {span.slot} is full: it holds {len(before)} entries.")
        paths = None if span.parents is None else _paths(span.parents, count, len(before))
        if span.drafts is not None and not _is_trunk(count - span.drafts, span):
            raise UsageError("The tokens before a span's drafts must be a chain that all its drafts follow.")
        positions = _positions(span, int(before[-1]) if len(before) else -1, paths)
        if max(positions) >= limits.max_context:
            raise UsageError(f"Position {max(positions)} is past the context of {limits.max_context} tokens.")
        is_long = span.slot in self._long_slots
        if takes.uses_cache and not is_long and limits.is_long(max(positions) + 1):
            raise UsageError(
                f"Position {max(positions)} is past LongRoPE's switch. Call `expect` with the length first."
            )
        entry_positions = np.empty(len(before) + count, np.int64)
        entry_positions[: len(before)], entry_positions[len(before) :] = before, positions
        wanted = [index % count for index in span.wanted]
        prompt = min(max(span.prompt, 0), count)
        placed = (span.slot, len(before), span.tokens, positions, wanted, entry_positions, paths)
        return Placement(*placed, span.states, prompt, is_long, adapter=self.adapter(span.slot))

    def _with_recurrence(self, span: Span, placement: Placement) -> Placement:
        assert self.recurrent
        count = len(span.tokens)
        drafts = (0 if span.parents is None else count) if span.drafts is None else span.drafts
        parents = range(-1, count - 1) if span.parents is None else span.parents
        return replace(placement, recurrence=self.recurrent.advance(span.slot, parents, min(drafts, MAX_STEP_TOKENS)))

    def _clear(self) -> None:
        """A backend that keeps books of its own should start them anew instead."""
        for slot in self._positions:
            self._truncate(slot, 0)

    def _exact_logits(self, hidden: Floats) -> Floats:
        raise NotImplementedError

    @abstractmethod
    def _run(self, graph: str, placements: list[Placement], top_k: int) -> Result:
        """Compute one step, writing the new entries in place. The result must own its arrays."""

    @abstractmethod
    def _move(self, slot: int, sources: Integers, targets: Integers) -> None:
        """Copy entries within a slot, reading all before writing any."""

    @abstractmethod
    def _truncate(self, slot: int, length: int) -> None:
        """Entries from `length` on are no longer needed. The slot may be one that was never filled."""

    @abstractmethod
    def _copy(self, source: int, target: int, length: int) -> None:
        """Fill the empty slot `target` with the first entries of `source`."""

    @abstractmethod
    def _read(self, slot: int, entries: Integers) -> list[Floats]: ...


def shared_length(first: list[int], second: list[int], most: int) -> int:
    """How many tokens, up to `most`, both start with. Slices compare much more quickly than single tokens."""
    low, high = 0, min(len(first), len(second), most)
    while low < high:
        middle = min((low + high + 1) // 2, 4 * low + 4)
        low, high = (middle, high) if first[low:middle] == second[low:middle] else (low, middle - 1)
    return low


def _paths(parents: Sequence[int], count: int, cached: int) -> list[list[int]]:
    if len(parents) != count or not all(-1 <= parent < index for index, parent in enumerate(parents)):
        raise UsageError("Each token needs a parent: -1 or an earlier token of its span.")
    paths: list[list[int]] = []
    for index, parent in enumerate(parents):
        paths.append([*(paths[parent] if parent >= 0 else ()), cached + index])
    return paths


def _is_trunk(length: int, span: Span) -> bool:
    """Whether every path of the span goes through its first `length` tokens."""
    parents = enumerate(span.parents or ())
    return length <= len(span.tokens) and all(parent >= min(index, length) - 1 for index, parent in parents)


def _positions(span: Span, last: int, paths: list[list[int]] | None) -> list[int]:
    """In plain Python: a step has just emptied the CPU's caches, and each NumPy function is slow to come back."""
    count = len(span.tokens)
    if span.positions is None:
        return [last + depth for depth in (range(1, count + 1) if paths is None else map(len, paths))]
    given = [int(position) for position in span.positions]
    parents = range(-1, count - 1) if span.parents is None else span.parents
    before = [*given, last]  # A root's parent is -1.
    if len(given) != count or any(own <= before[parent] for own, parent in zip(given, parents, strict=True)):
        raise UsageError("Each token needs a position greater than its parent's and than every cached one.")
    return given
