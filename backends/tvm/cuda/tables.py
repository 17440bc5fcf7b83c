"""Describes a step to the kernels, in the tables that `plan.Region` names."""

import operator
from collections.abc import Sequence

import numpy as np

from infopt.ir.signature import MAIN, Signature, Window
from infopt.runtime.executor import MAX_STEP_TOKENS, Placement

from ..cache import PagedCache
from ..pages import PAGE, most_pages
from ..updates import MAX_UPDATES, Spans, Updates, updates
from .device import Device
from .plan import PATH_WORDS, Column, Region, table_width

_WORD = 2**32 - 1
_CHAIN = (_WORD,) * PATH_WORDS
_address = operator.attrgetter("address")


class Tables:
    """They are written in plain Python, which for a few tokens is quicker than NumPy."""

    def __init__(self, device: Device, cache: PagedCache, signature: Signature, windows: list[Window]) -> None:
        self._device, self._cache, self._windows = device, cache, windows
        self._width, self._most_pages = table_width(len(windows)), most_pages(signature.max_context)
        self._tokens = device.mirrored(Region.TOKENS, (MAX_STEP_TOKENS * (self._width + self._most_pages),), np.uint32)
        self.states = device.mirrored(Region.STATES, (MAX_STEP_TOKENS, signature.graphs[MAIN].hidden), np.float32)
        if signature.recurrent.size:
            self._spans = device.mirrored(Region.SPANS, (MAX_STEP_TOKENS, len(Spans)), np.int64)
            self._updates = device.mirrored(Region.UPDATES, (MAX_UPDATES, len(Updates)), np.int64)

    def write(self, placements: list[Placement], tokens: int, uses_cache: bool) -> None:
        rows, pages, wanted, first, done = list[int](), list[int](), list[int](), 0, 0
        for number, span in enumerate(placements):
            table = self._cache.reserve(span.slot, span.cached, len(span.entry_positions)) if uses_cache else []
            rows += self._rows(span, table, tokens * self._width + len(pages))
            pages += table
            wanted += [first + index for index in span.wanted]
            if span.states is not None:
                self.states[first : first + len(span.tokens)] = span.states
            if span.recurrence:
                stop = done + len(span.recurrence.parents)
                self._spans[number] = span.recurrence.state.address, done, stop
                self._updates[done:stop], done = list(updates(span.recurrence, first, _address)), stop
            first += len(span.tokens)
        rows[Column.WANTED : len(wanted) * self._width : self._width] = wanted
        self._tokens[: len(rows) + len(pages)] = rows + pages

    def upload(self, tokens: int, spans: int, has_states: bool, is_recurrent: bool) -> None:
        """As much as any step of this shape may have written, so that a captured copy serves them all."""
        self._device.upload(Region.TOKENS, self._tokens[: tokens * self._width + spans * self._most_pages])
        if has_states:
            self._device.upload(Region.STATES, self.states[:tokens])
        if is_recurrent:
            self._device.upload(Region.SPANS, self._spans[:spans])
            self._device.upload(Region.UPDATES, self._updates[: tokens + spans * MAX_STEP_TOKENS])

    def _rows(self, span: Placement, pages: list[int], table: int) -> list[int]:
        """In the order of `Column`."""
        count, cached, rows = len(span.tokens), span.cached, list[int]()
        firsts = [_first_seen(span, window) for window in self._windows]
        for index, (token, position) in enumerate(zip(span.tokens, span.positions, strict=True)):
            entry, path = cached + index, span.paths and span.paths[index]
            target = pages[entry // PAGE] * PAGE + entry % PAGE if pages else 0
            length = cached + len(path) if path else entry + 1
            rows += (token, position, index >= span.prompt, span.is_long, span.adapter, 0)
            rows += (table, entry, target, cached, count - index, length)
            rows += _path_words(path, cached) if path else _CHAIN
            rows += (each[index] for each in firsts)
        return rows


def _first_seen(span: Placement, window: Window) -> Sequence[int]:
    if not window.size:
        return [0] * len(span.tokens)
    too_old = span.out_of_window(window).tolist()
    if span.paths is None:
        return too_old
    return [
        old if old < span.cached else path[old - span.cached] for old, path in zip(too_old, span.paths, strict=True)
    ]


def _path_words(path: list[int], cached: int) -> list[int]:
    start = cached - cached % PAGE
    bits = sum(1 << entry - start for entry in path) + (1 << cached - start) - 1
    return [bits >> 32 * word & _WORD for word in range(PATH_WORDS)]
