"""Predicts what a recipe would give, from the program's shapes and a few seconds of timing."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce

from infopt.calibration.data import HELD_OUT_TOKENS, MAX_TOKENS
from infopt.compile.auto.probe import Shape
from infopt.compile.auto.roofline import Roofline, kinds_for
from infopt.compile.pipeline.auto import Auto
from infopt.compile.pipeline.base import Pass, Stage
from infopt.compile.pipeline.recipe import spec
from infopt.compile.pipeline.run import check_passes
from infopt.errors import UsageError
from infopt.ir import FloatWeight, Program, widths
from infopt.ir.analysis import signature
from infopt.ir.outline import Change, Outline
from infopt.ir.weights.packing import PLANES
from infopt.runtime.backend import Backend
from infopt.runtime.model import Model
from infopt.support import plugins
from infopt.support.resources import Needs

_LIBRARIES = 750e6
"""Bytes of memory that Python, torch, transformers and a backend take."""
_WRITTEN_TOKENS = 8192
"""The cache has room for about this many while a model writes its calibration text."""
_MARGIN = 0.95
"""Predicted sizes are within a few percent, so this share of one is a lower bound."""

_Changes = dict[str, Change | None]
"""By the name of the pass."""


@dataclass(frozen=True)
class Forecast:
    passes: str
    predicted_size: int
    predicted_cache_bytes_per_token: int
    max_context: int
    predicted_peak_compile_bytes: int
    predicted_tokens_per_second: float | None
    """Of plain decoding. None for another machine."""
    unforeseen: list[str]
    """The passes that do not say what they change, and so are not counted."""


@dataclass(frozen=True)
class ExtraSteps:
    """What a compile does besides running its passes."""

    writes_text: bool
    """The model generates its own calibration text."""
    measures: bool
    """A search or a report builds and measures the result."""


def auto_range(auto: Auto, given: list[Pass]) -> list[list[Pass]]:
    """What `auto` will choose depends on the weights, so one recipe for each bit width stands in for it."""
    if auto.max_kl == 0 or "quantize" in auto.exclude or any(each.stage == Stage.QUANTIZE for each in given):
        return [given]
    widths = [plugins.load("pass", "quantize")(bits=bits) for bits in reversed(PLANES)]
    return [sorted([*given, width], key=lambda each: (each.stage, each.rank)) for width in widths]


def forecast(
    program: Program,
    recipes: Sequence[Sequence[Pass]],
    backend: Backend,
    extra: ExtraSteps,
    compile_program: Callable[[Program], Model] | None,
) -> list[Forecast]:
    """Speed is predicted if programs can be compiled and run here."""
    base, outlines, changes = Outline.of(program), [], []
    for passes in recipes:
        changes.append(_changes(program, passes))
        outlines.append(_after(base, changes[-1]))
    kinds = kinds_for(outlines, sparse=any(0 < read < 1 for each in outlines for read in each.read.values()))
    roofline = Roofline.fit(Shape.of(program), kinds, compile_program) if compile_program else None

    found = []
    for passes, own, outline in zip(recipes, changes, outlines, strict=True):
        found.append(
            Forecast(
                passes=spec(passes),
                predicted_size=outline.size,
                predicted_cache_bytes_per_token=round(
                    outline.cache_values * backend.cache_bits(outline.cache_bits) / 8
                ),
                max_context=program.max_context,
                predicted_peak_compile_bytes=round(_peak_bytes(program, base, own, extra)),
                predicted_tokens_per_second=roofline.tokens_per_second(outline) if roofline else None,
                unforeseen=[name for name, change in own.items() if change is None],
            )
        )
    return found


def needs(program: Program, depth: float, recipes: Sequence[Sequence[Pass]], extra: ExtraSteps) -> Needs:
    """The least that any of the recipes takes, for a model with `depth` times the layers of `program`."""
    base, found = Outline.of(program).deepened(depth), []
    # The check against the source widens one matrix at a time.
    narrow = (x for x in program.weights.values() if isinstance(x, FloatWeight) and x.tensor.element_size() < 4)
    widened = 4 * max((weight.tensor.numel() for weight in narrow), default=0)
    for passes in recipes:
        try:
            changes = _changes(program, passes)
        except UsageError:  # An option may name a layer that `program` lacks. A real fault is reported later.
            return Needs()
        if any(changes[each.name] is None and each.stage <= Stage.QUANTIZE for each in passes):
            return Needs()
        weights = _after(base, changes).weights
        made = sum(n * form.bytes_per_weight for (role, form), n in weights.items() if (role, form) not in base.weights)
        # Each role counts at its narrowest format, since what is excluded from the first layers may not be from others.
        narrowest = {role: min(x.bytes_per_weight for own, x in weights if own == role) for role, _ in weights}
        size = sum(count * narrowest[role] for (role, _), count in weights.items())
        peak = _peak_bytes(program, base, changes, extra)
        found.append(Needs(_MARGIN * widened, peak, _MARGIN * size, _MARGIN * min(made, size)))
    return min(found, key=lambda each: each.least_disk)


def _changes(program: Program, passes: Sequence[Pass]) -> _Changes:
    check_passes(passes, program)
    return {each.name: each.foresee(program) for each in passes}


def _after(base: Outline, changes: _Changes) -> Outline:
    return reduce(Outline.after, filter(None, changes.values()), base)


def _peak_bytes(program: Program, base: Outline, changes: _Changes, extra: ExtraSteps) -> float:
    size = _after(base, changes).size
    working: float = size
    if any(change.calibrates for change in changes.values() if change):
        working = max(working + _statistics_bytes(program), _writing_bytes(base) if extra.writes_text else 0)
    if extra.measures:  # The source's predictions in float16, its build, and the best model so far.
        working += 1.5 * HELD_OUT_TOKENS * signature(program).vocabulary + base.size + 2 * size
    return _LIBRARIES + base.size + working


def _statistics_bytes(program: Program) -> int:
    """A few copies of the widest activations, and of their second moments."""
    *inner, _ = sorted({*widths(program, program.main).values()})  # The widest is the logits.
    return 4 * inner[-1] * (3 * MAX_TOKENS + 4 * inner[-1])


def _writing_bytes(base: Outline) -> float:
    """An 8-bit program, its build and its cache."""
    return 2 * 1.06 * sum(base.weights.values()) + 2 * base.cache_values * _WRITTEN_TOKENS
