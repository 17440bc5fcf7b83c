"""The static states of an encoder-decoder's sequences. All the slots that have one source share its state."""

import hashlib
import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, SupportsIndex

import numpy as np
from numpy.typing import NDArray

from infopt.ir.signature import MAIN, Signature


class SourceSequence:
    """What an encoder reads: token ids, or a row for each frame of speech. Equal ones hash alike."""

    def __init__(self, tokens: NDArray[Any], warning: str | None = None) -> None:
        """A `warning` says that it was cut."""
        self.tokens, self.warning = np.ascontiguousarray(tokens), warning
        self.digest = hashlib.sha256(self.tokens.data).hexdigest()

    def __len__(self) -> int:
        return len(self.tokens)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, SourceSequence) and self.digest == other.digest

    def __hash__(self) -> int:
        return hash(self.digest)

    @property
    def ids(self) -> list[int]:
        """Speech has none."""
        return self.tokens.tolist() if self.tokens.ndim == 1 else []


class Conditioned(list[int]):
    """A decoder's token ids, with the source that they follow from. A slice of them keeps it."""

    def __init__(self, ids: Iterable[int], source: SourceSequence) -> None:
        super().__init__(ids)
        self.source = source

    def __getitem__(self, index: SupportsIndex | slice) -> Any:
        found = super().__getitem__(index)
        return Conditioned(found, self.source) if isinstance(found, list) else found


def source_of(ids: object) -> SourceSequence | None:
    return ids.source if isinstance(ids, Conditioned) else None


class StaticPlace(NamedTuple):
    number: int
    """The state's, in a `StaticMemory`."""
    length: int


class StaticMemory(ABC):
    """A backend's, for numbered states."""

    entry_bytes: int
    """For each token of a source."""

    @abstractmethod
    def fill(self, number: int, rows: NDArray[np.float32]) -> None:
        """The rows are laid out as a `StaticState`, and may be overwritten afterwards."""

    @abstractmethod
    def free(self, number: int) -> None: ...

    @abstractmethod
    def clear(self) -> None:
        """Free all, even if an interrupt cut off an earlier call."""


class StaticStates:
    """A source is encoded when a step first needs it, and its state is freed when no slot has it any longer.

    A slot without a source has one row of zeros, which serves to time a step.
    """

    encode: Callable[[Sequence[SourceSequence]], Iterable[tuple[SourceSequence, NDArray[np.float32]]]]
    """Runs the encoder. Whoever opens both halves sets it."""

    def __init__(self, encoder: Signature, memory: StaticMemory) -> None:
        self._memory, self._blank = memory, np.zeros((1, encoder.graphs[MAIN].logits), np.float32)
        self.most_bytes = encoder.max_context * memory.entry_bytes
        """Of one state."""
        self.sources: dict[int, SourceSequence] = {}
        """By slot."""
        self._places: dict[SourceSequence | None, StaticPlace] = {}

    def assign(self, slot: int, source: SourceSequence | None) -> None:
        self.sources.pop(slot, None)
        if source is not None:
            self.sources[slot] = source
        for unused in self._places.keys() - self.sources.values():
            self._memory.free(self._places.pop(unused).number)

    def places(self, slots: Sequence[int]) -> list[StaticPlace]:
        """Those of the slots' states, which are made now if need be."""
        wanted = [self.sources.get(slot) for slot in slots]
        if missing := [source for source in dict.fromkeys(wanted) if source not in self._places]:
            blank = [(None, self._blank)] if None in missing else []
            for source, rows in itertools.chain(blank, self.encode([*filter(None, missing)])):
                number = min(set(range(len(self._places) + 1)) - {place.number for place in self._places.values()})
                self._memory.fill(number, rows)
                self._places[source] = StaticPlace(number, len(rows))
        return [self._places[source] for source in wanted]

    def held_bytes(self, *more: SourceSequence | None) -> int:
        """Once every slot's source has been encoded, and any `more`."""
        return sum(map(len, {*self.sources.values(), *filter(None, more)})) * self._memory.entry_bytes

    def clear(self) -> None:
        self.sources, self._places = {}, {}
        self._memory.clear()
