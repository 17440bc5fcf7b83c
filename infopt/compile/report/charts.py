"""Lays out the page's two charts. The template draws them."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field

from infopt.compile.report.contents import CompileReport, Roof
from infopt.support.units import mebibytes, nats

WIDTH, HEIGHT = 520, 320
LEFT, RIGHT, TOP, BOTTOM = 54, WIDTH - 18, 16, HEIGHT - 44

_LEAST_KL = 1e-4
"""The axis is logarithmic, so anything closer is drawn here."""


@dataclass(frozen=True)
class Axis:
    title: str
    ticks: list[float]
    start: float
    end: float
    is_logarithmic: bool

    @classmethod
    def logarithmic(cls, title: str, values: Iterable[float], start: float, end: float) -> "Axis":
        powers = [math.log10(value) for value in values]
        low = math.floor(min(powers))
        return cls(title, [10.0**n for n in range(low, max(math.ceil(max(powers)), low + 1) + 1)], start, end, True)

    @classmethod
    def linear(cls, title: str, most: float, start: float, end: float) -> "Axis":
        unit = 10 ** math.floor(math.log10(most / 5))
        step = next(unit * n for n in (1, 2, 5, 10) if 6 * unit * n >= 1.05 * most)
        return cls(title, [step * n for n in range(math.ceil(1.05 * most / step) + 1)], start, end, False)

    def at(self, value: float) -> float:
        scale = math.log if self.is_logarithmic else float
        low, high = self.ticks[0], self.ticks[-1]
        share = (scale(min(max(value, low), high)) - scale(low)) / (scale(high) - scale(low))
        return round(self.start + share * (self.end - self.start), 1)


@dataclass(frozen=True)
class Mark:
    x: float
    y: float
    style: str
    tip: str
    label: str = ""


@dataclass(frozen=True)
class Chart:
    x: Axis
    y: Axis
    marks: list[Mark]
    line: list[tuple[float, float]] = field(default_factory=list)
    limit: float | None = None


def frontier_chart(report: CompileReport, level: float) -> Chart:
    """A search's finalists over its predicted frontier, or else the model after each pass."""

    def mark(passes: str, kl: float, speed: float, size: int, style: str, label: str = "") -> Mark:
        return Mark(kl, speed, style, f"{passes}: KL {nats(kl)}, {speed:,.1f} tokens/s, {mebibytes(size)}", label)

    search, marks = report.search, []
    for each in search.finalists if search else ():
        marks.append(mark(each.passes, each.kl, level * each.speed, each.size, "within" if each.fits else "over"))
    for row in report.rows:
        if row.kl is not None and row.tokens_per_second:
            label = "Chosen" if row is report.rows[-1] else "Source" if row is report.rows[0] else ""
            style = "chosen" if row is report.rows[-1] else "within"
            marks.append(mark(row.passes, row.kl, row.tokens_per_second, row.size, style, label))
    line = [(each.kl, each.tokens_per_second) for each in search.frontier] if search else []
    limit = search.max_kl if search else None
    points = [*line, *((each.x, each.y) for each in marks)]
    x = Axis.logarithmic(
        "KL divergence, nats", [_LEAST_KL, *(max(kl, _LEAST_KL) for kl, _ in points), limit or _LEAST_KL], LEFT, RIGHT
    )
    y = Axis.linear("Decode, tokens/s", max(speed for _, speed in points), BOTTOM, TOP)
    return Chart(x, y, marks, line, limit)


def roofline_chart(roof: Roof) -> Chart:
    marks = []
    for load in roof.loads:
        rate = load.operations_per_second / 1e9
        tip = f"{load.name}: {rate:,.1f} G multiply-adds a second, reading {rate / load.operations_per_byte:,.1f} GB/s"
        marks.append(
            Mark(load.operations_per_byte, rate, "chosen" if load.name == "After" else "within", tip, load.name)
        )
    bandwidth, peak = roof.bytes_per_second / 1e9, roof.operations_per_second / 1e9
    x = Axis.logarithmic(
        "Multiply-adds for each byte read", [peak / bandwidth, *(each.x for each in marks)], LEFT, RIGHT
    )
    line = [(x.ticks[0], x.ticks[0] * bandwidth), (peak / bandwidth, peak), (x.ticks[-1], peak)]
    y = Axis.logarithmic("G multiply-adds a second", [line[0][1], 1.5 * peak, *(each.y for each in marks)], BOTTOM, TOP)
    return Chart(x, y, marks, line)
