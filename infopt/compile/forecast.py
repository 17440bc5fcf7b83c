"""Predicts what a recipe would give, from the program's shapes and a few seconds of timing."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from infopt.compile.auto.probe import Shape
from infopt.compile.auto.roofline import Roofline, kinds_for
from infopt.compile.needs import ExtraSteps, after, foreseen, peak_memory
from infopt.compile.pipeline.auto import Auto
from infopt.compile.pipeline.base import Pass, Stage
from infopt.compile.pipeline.recipe import spec
from infopt.ir import Program
from infopt.ir.outline import Outline
from infopt.ir.weights.packing import PLANES
from infopt.runtime.backend import Backend
from infopt.runtime.model import Model
from infopt.support import plugins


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
        changes.append(foreseen(program, passes))
        outlines.append(after(base, changes[-1]))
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
                predicted_peak_compile_bytes=round(peak_memory(program, base, own, extra)),
                predicted_tokens_per_second=roofline.tokens_per_second(outline) if roofline else None,
                unforeseen=[name for name, change in own.items() if change is None],
            )
        )
    return found
