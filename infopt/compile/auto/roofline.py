"""Predicts the time of a one-token step from an outline.

A matrix is read as fast as the lower of two roofs allows: memory's, or that of the arithmetic that its format needs
(Williams et al., 2009). Which of them holds depends on the machine and the backend, so each format's rate is measured.
"""

import statistics
import time
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from typing import Self

from infopt.compile.auto.probe import CONTEXT, DENSITY, EMPTY, Shape, WeightFormat, probe
from infopt.ir import MAIN, Program
from infopt.ir.outline import Outline
from infopt.ir.weights import Encoding, IntegerEncoding
from infopt.ir.weights.packing import BLOCK
from infopt.runtime.executor import Span
from infopt.runtime.model import Model

_ROUNDS = 60


@dataclass(frozen=True)
class Roofline:
    """In seconds."""

    step: float
    sublayer: float
    """What each takes besides reading its weights: attention, norms, and waking threads."""
    per_weight: list[tuple[WeightFormat, float]]

    @classmethod
    def fit(cls, shape: Shape, kinds: Collection[WeightFormat], compile_program: Callable[[Program], Model]) -> Self:
        ordered = sorted(kinds, key=lambda kind: (kind.is_sparse, kind.encoding.bits, str(kind.encoding)))
        shape = shape.shortened(ordered)
        times = _time_graphs(compile_program(probe(shape, ordered)))
        # A tiny model's weights may take less time than the clock's noise.
        reading = [max(times[str(index)] - times[MAIN], 0.01 * times[MAIN]) for index in range(len(ordered))]
        return cls(
            step=times[EMPTY],
            sublayer=max(times[MAIN] - times[EMPTY], 0) / (2 * shape.layers),
            per_weight=[(kind, seconds / shape.weights) for kind, seconds in zip(ordered, reading, strict=True)],
        )

    def tokens_per_second(self, outline: Outline) -> float:
        rates, seconds = dict(self.per_weight), self.step + self.sublayer * outline.sublayers
        for (role, form), count in outline.weights.items():
            if read := outline.read.get(role, 1):
                count *= outline.routed if role == "experts" else 1
                plain = _plain(form)
                share = form.bytes_per_weight / plain.bytes_per_weight
                if read < 1:  # On the line through the dense time and the one that was measured.
                    saving = 1 - rates[WeightFormat(plain, True)] / rates[WeightFormat(plain)]
                    share *= max(1 - saving * (1 - read) / (1 - DENSITY), read)
                seconds += count * rates[WeightFormat(plain)] * share
        # Recurrent state is read and written, at the pace of the format that is closest to being bound by memory.
        per_byte = min(each / kind.encoding.bytes_per_weight for kind, each in self.per_weight if not kind.is_sparse)
        return 1 / (seconds + 8 * outline.state_values * per_byte)


def kinds_for(outlines: Iterable[Outline], sparse: bool) -> set[WeightFormat]:
    """What a roofline must have measured to predict these, and if they may be made `sparse`, that too."""
    forms = {form for outline in outlines for role, form in outline.weights if outline.read.get(role, 1)}
    return {WeightFormat(_plain(form), is_sparse) for form in forms for is_sparse in {False, sparse}}


def _plain(encoding: Encoding) -> Encoding:
    """Each encoding takes seconds to build, and larger groups differ only by their bytes."""
    return IntegerEncoding(encoding.bits, BLOCK) if isinstance(encoding, IntegerEncoding) else encoding


def _time_graphs(model: Model) -> dict[str, float]:
    executor, cached = model.engine.executor, CONTEXT // 2
    executor.keep(0, ())
    executor.step([Span(0, range(cached), prompt=cached)])
    times: dict[str, list[float]] = {graph: [] for graph in executor.signature.graphs}
    for _ in range(_ROUNDS):
        for graph, samples in times.items():
            start = time.perf_counter()
            executor.step([Span(0, [1])], 1, graph)
            samples.append(time.perf_counter() - start)
            executor.truncate(0, cached)
    # Medians compare the graphs steadily, but an answer also waits for the slow steps.
    medians = {graph: statistics.median(samples) for graph, samples in times.items()}
    slowness = sum(map(statistics.fmean, times.values())) / sum(medians.values())
    return {graph: slowness * median for graph, median in medians.items()}
