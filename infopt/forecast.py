"""Predicts what a recipe would give, from the program's shapes and a few seconds of timing."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from infopt import plugins
from infopt.auto.probe import Shape
from infopt.auto.roofline import Roofline, kinds_for
from infopt.backend import Backend
from infopt.calibration import HELD_OUT_TOKENS, MAX_TOKENS
from infopt.ir import Program, widths
from infopt.ir.analysis import signature
from infopt.ir.outline import Outline
from infopt.ir.packing import PLANES
from infopt.model import Model
from infopt.pipeline.auto import Auto
from infopt.pipeline.base import Pass, Stage
from infopt.pipeline.recipe import spec
from infopt.pipeline.run import check_passes

_LIBRARIES = 750e6
"""Bytes of memory that Python, torch, transformers and a backend take."""
_WRITTEN_TOKENS = 8192
"""The cache has room for about this many while a model writes its calibration text."""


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
class Work:
    """What a compile does besides running its passes."""

    writes_text: bool
    measures: bool


def auto_range(auto: Auto, given: list[Pass]) -> list[list[Pass]]:
    """What `auto` will choose depends on the weights, so each uniform width stands for it."""
    if auto.max_kl == 0 or "quantize" in auto.exclude or any(each.stage == Stage.QUANTIZE for each in given):
        return [given]
    widths = [plugins.load("pass", "quantize")(bits=bits) for bits in reversed(PLANES)]
    return [sorted([*given, width], key=lambda each: (each.stage, each.rank)) for width in widths]


def forecast(
    program: Program,
    recipes: Sequence[Sequence[Pass]],
    backend: Backend,
    work: Work,
    compile_program: Callable[[Program], Model] | None,
) -> list[Forecast]:
    """Speed is predicted if programs can be compiled and run here."""
    base, changes, outlines = Outline.of(program), [], []
    for passes in recipes:
        check_passes(passes, program)
        changes.append({each.name: each.foresee(program) for each in passes})
        outlines.append(base)
        for change in filter(None, changes[-1].values()):
            outlines[-1] = outlines[-1].after(change)
    kinds = kinds_for(outlines, sparse=any(0 < read < 1 for each in outlines for read in each.read.values()))
    roofline = Roofline.fit(Shape.of(program), kinds, compile_program) if compile_program else None

    found = []
    for passes, own, outline in zip(recipes, changes, outlines, strict=True):
        working: float = outline.size
        if any(change.calibrates for change in own.values() if change):
            working = max(working + _statistics_bytes(program), _writing_bytes(base) if work.writes_text else 0)
        if work.measures:  # The source's predictions in float16, its build, and the best model so far.
            working += 1.5 * HELD_OUT_TOKENS * signature(program).vocabulary + base.size + 2 * outline.size
        found.append(
            Forecast(
                passes=spec(passes),
                predicted_size=outline.size,
                predicted_cache_bytes_per_token=round(
                    outline.cache_values * backend.cache_bits(outline.cache_bits) / 8
                ),
                max_context=program.max_context,
                predicted_peak_compile_bytes=round(_LIBRARIES + base.size + working),
                predicted_tokens_per_second=roofline.tokens_per_second(outline) if roofline else None,
                unforeseen=[name for name, change in own.items() if change is None],
            )
        )
    return found


def _statistics_bytes(program: Program) -> int:
    """A few copies of the widest activations, and of their second moments."""
    *inner, _ = sorted({*widths(program, program.main).values()})  # The widest is the logits.
    return 4 * inner[-1] * (3 * MAX_TOKENS + 4 * inner[-1])


def _writing_bytes(base: Outline) -> float:
    """An 8-bit program, its build and its cache."""
    return 2 * 1.06 * sum(base.weights.values()) + 2 * base.cache_values * _WRITTEN_TOKENS
