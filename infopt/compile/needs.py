"""The time, memory and disk space that a compilation takes, from the shapes of a program."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, reduce
from math import prod

import torch

from infopt.calibration.data import HELD_OUT_TOKENS, written_tokens
from infopt.calibration.products import product
from infopt.compile.pipeline.base import Pass, Stage
from infopt.compile.pipeline.run import check_passes
from infopt.errors import UsageError
from infopt.ir import FloatWeight, Program, widths
from infopt.ir.analysis import signature
from infopt.ir.outline import Change, Effort, Outline
from infopt.support.resources import Needs

_LIBRARIES = 700e6
"""Bytes of private memory that Python, torch, transformers and a backend take."""
_ROUNDING_BYTES = 300e6
_ROUNDED_COPIES = 1.3
"""The copies of a rounded head on their way to the cache, as a share of its size in float32."""
_CACHED_TOKENS = 4096
"""The cache holds about this many while a model writes its calibration text."""
_BYTES_AT_8_BITS = 1.06
_MARGIN = 0.95
"""Predicted sizes are within a few percent, so this share of one is a lower bound."""
_EVERY_COMPILE = Effort(per_weight=1200, seconds=15)
"""To load, hash, trace, check, write, build and measure."""
_WRITING_TEXT = Effort(per_weight=600, per_token=1, seconds=10)

Changes = dict[str, Change | None]
"""By the name of the pass."""


@dataclass(frozen=True)
class ExtraSteps:
    """What a compile does besides running its passes."""

    given_tokens: int | None
    """Of the user's calibration text. With none, the model writes its own."""
    measures: bool
    """A search or a report builds and measures the result."""

    def tokens(self, model: Outline) -> int:
        return written_tokens(model) if self.given_tokens is None else self.given_tokens


def needs(program: Program, depth: float, recipes: Sequence[Sequence[Pass]], extra: ExtraSteps) -> Needs:
    """Those of the recipe that takes least, for a model with `depth` times the layers of `program`."""
    base, found = Outline.of(program).deepened(depth), []
    for passes in recipes:
        try:
            changes = foreseen(program, passes)
        except UsageError:  # An option may name a layer that `program` lacks. A real fault is reported later.
            return Needs()
        if any(each.stage <= Stage.QUANTIZE and changes[each.name] is None for each in passes):
            return Needs()
        outline = after(base, changes)
        weights = outline.weights
        made = sum(n * form.bytes_per_weight for (role, form), n in weights.items() if (role, form) not in base.weights)
        # Each role counts at its narrowest format, since what is excluded from the first layers may not be from others.
        narrowest = {role: min(x.bytes_per_weight for own, x in weights if own == role) for role, _ in weights}
        size = sum(count * narrowest[role] for (role, _), count in weights.items())
        untimed = [name for name, change in changes.items() if not change or (change.calibrates and not change.effort)]
        found.append(
            Needs(
                least_memory=_MARGIN * _widened_bytes(program),
                peak_memory=peak_memory(program, base, changes, extra),
                least_disk=_MARGIN * size,
                least_spilled=_MARGIN * min(made, size),
                peak_disk=_peak_disk(base, outline.size, made, changes, extra),
                seconds=_seconds(base, changes, extra),
                untimed=tuple(untimed),
            )
        )
    return min(found, key=lambda each: each.least_disk)


def foreseen(program: Program, passes: Sequence[Pass]) -> Changes:
    check_passes(passes, program)
    return {each.name: each.foresee(program) for each in passes if each.stage < Stage.FUSION}


def after(base: Outline, changes: Changes) -> Outline:
    return reduce(Outline.after, filter(None, changes.values()), base)


def peak_memory(program: Program, base: Outline, changes: Changes, extra: ExtraSteps) -> float:
    """Private memory. The checkpoint and the finished weights are mapped from disk, so they do not count."""
    widened = _widened_bytes(program)
    phases: list[float] = [widened]
    if _calibrates(changes):
        *_, inner, _ = sorted({*widths(program, program.main).values()})  # The widest is the logits.
        phases.append(4 * 3 * inner * extra.tokens(base) + _ROUNDING_BYTES)  # Three values of that width in float32.
        phases.append(_ROUNDED_COPIES * widened + _ROUNDING_BYTES)
        phases.append(2 * base.cache_values * _CACHED_TOKENS if extra.given_tokens is None else 0)
    predictions = 1.5 * HELD_OUT_TOKENS * signature(program).vocabulary if extra.measures else 0
    return _LIBRARIES + max(phases) + predictions


def _calibrates(changes: Changes) -> bool:
    return any(change.calibrates for change in changes.values() if change)


def _widened_bytes(program: Program) -> int:
    """The check against the source widens one matrix at a time."""
    narrow = (x for x in program.weights.values() if isinstance(x, FloatWeight) and x.tensor.element_size() < 4)
    return 4 * max((prod(weight.shape) for weight in narrow), default=0)


def _peak_disk(base: Outline, size: float, made: float, changes: Changes, extra: ExtraSteps) -> float:
    """New weights wait in the cache folder until the artifact is written, and calibrated ones are also cached."""
    if not _calibrates(changes):
        return size + made
    quick_model = 2 * _BYTES_AT_8_BITS * sum(base.weights.values()) if extra.given_tokens is None else 0
    return max(size + 2 * made, quick_model)


def _seconds(base: Outline, changes: Changes, extra: ExtraSteps) -> float:
    efforts = [_EVERY_COMPILE, *(change.effort for change in changes.values() if change and change.effort)]
    efforts += [_WRITING_TEXT] if _calibrates(changes) and extra.given_tokens is None else []
    read = sum(count * base.share_read(role) for (role, _), count in base.weights.items())
    weights, tokens = sum(base.weights.values()), extra.tokens(base)
    work = sum(each.per_weight * weights + each.per_token * read * tokens for each in efforts)
    return work / _multiply_adds_per_second(torch.get_num_threads()) + sum(each.seconds for each in efforts)


@cache
def _multiply_adds_per_second(threads: int) -> float:
    """The best of a few products, on torch's current `threads`."""
    x, times = torch.ones(1024, 1024), []
    for _ in range(4):
        start = time.perf_counter()
        product(x, x)
        times.append(time.perf_counter() - start)
    return len(x) ** 3 / min(times)
