"""The contract between the runtime and a backend for an encoder, which keeps nothing from one step to the next."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from infopt.errors import NumericalError
from infopt.runtime.executor import Floats
from infopt.runtime.mapped_file import MappedFile
from infopt.runtime.state.static import SourceSequence

STEP_TOKENS = 512
"""Texts share a step up to this many tokens, whose activations still fit the CPU's caches. A longer one is alone."""


@dataclass(frozen=True)
class Text:
    """A text as an encoder reads it, or a cross-encoder's pair of them."""

    ids: list[int]
    token_types: list[int]
    unpooled: int = 0
    """How many of the first tokens are left out of the pooling."""
    was_cut: bool = False
    frames: Floats | None = None
    """Of speech, with a row for each of the ids, which then mean nothing."""


class EncoderExecutor(ABC):
    """One thread at a time may use it."""

    mapped_files: Sequence[MappedFile] = ()

    def step(self, texts: Sequence[Text]) -> Floats:
        """A row for each text, or for each token of a static state. They must be a group that `steps` gives."""
        run = partial(self._run, texts)
        for file in self.mapped_files:
            run = partial(file.guard, run)
        if not np.isfinite(results := run()).all():
            raise NumericalError("The model computed NaN or infinite results. Its weights or activations overflow.")
        return results

    def static_states(self, sources: Sequence[SourceSequence]) -> Iterator[tuple[SourceSequence, Floats]]:
        """For the first half of an encoder-decoder. Each is valid only until the next is asked for."""
        texts = [Text(x.ids or [0] * len(x), [0] * len(x), frames=None if x.ids else x.tokens) for x in sources]
        for group in steps(texts):
            rows, stop = self.step([texts[index] for index in group]), 0
            for source in (sources[index] for index in group):
                yield source, rows[stop : (stop := stop + len(source))]

    @abstractmethod
    def _run(self, texts: Sequence[Text]) -> Floats:
        """The next step may overwrite the result."""


def steps(texts: Sequence[Text]) -> Iterator[list[int]]:
    """The texts' indexes, from the shortest to the longest, in groups that fill a step."""
    group, room = list[int](), STEP_TOKENS
    for index in sorted(range(len(texts)), key=lambda index: len(texts[index].ids)):
        if group and len(texts[index].ids) > room:
            yield group
            group, room = [], STEP_TOKENS
        group.append(index)
        room -= len(texts[index].ids)
    if group:
        yield group
