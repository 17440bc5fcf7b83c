"""Draws accuracy against seconds, as SVG."""

from html import escape

from infopt.compile.report.charts import BOTTOM, HEIGHT, LEFT, RIGHT, TOP, WIDTH, Axis
from infopt.measure.accuracy import AccuracyReport

_INK, _GRID, _MARK = "#222", "#ddd", "#1f6feb"


def plot(report: AccuracyReport) -> str:
    """Each bar is one standard error to either side."""
    highest = max(100 * (each.accuracy + each.standard_error) for each in report.results)
    x = Axis.linear("Seconds for a question", 1.15 * max(each.seconds for each in report.results), LEFT, RIGHT)
    y = Axis.linear(f"Right answers of {report.questions}, %", min(max(highest, 5), 95), BOTTOM, TOP)
    parts = [f'<rect width="{WIDTH}" height="{HEIGHT}" fill="white"/>', _text((LEFT + RIGHT) / 2, HEIGHT - 8, x.title)]
    parts.append(f'<g transform="rotate(-90)">{_text(-(TOP + BOTTOM) / 2, 16, y.title)}</g>')
    for tick in x.ticks:
        parts += [_line(x.at(tick), TOP, x.at(tick), BOTTOM, _GRID), _text(x.at(tick), BOTTOM + 16, f"{tick:g}")]
    for tick in y.ticks:
        parts += [
            _line(LEFT, y.at(tick), RIGHT, y.at(tick), _GRID),
            _text(LEFT - 6, y.at(tick) + 4, f"{tick:g}", "end"),
        ]
    for each in report.results:
        across = x.at(each.seconds)
        low, middle, high = (y.at(100 * (each.accuracy + side * each.standard_error)) for side in (-1, 0, 1))
        parts += [
            _line(across, low, across, high, _MARK),
            f'<circle cx="{across}" cy="{middle}" r="4" fill="{_MARK}"/>',
        ]
        parts.append(_text(across + 8, middle + 4, each.method, "start"))
    head = f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {HEIGHT}" width="{WIDTH}" font-size="12"'
    return "\n".join([f'{head} font-family="sans-serif">', *parts, "</svg>\n"])


def _line(x1: float, y1: float, x2: float, y2: float, colour: str) -> str:
    return f'<line x1="{x1}" y1="{y1}" x2="{x2}" y2="{y2}" stroke="{colour}"/>'


def _text(x: float, y: float, text: str, anchor: str = "middle") -> str:
    return f'<text x="{x}" y="{y}" text-anchor="{anchor}" fill="{_INK}">{escape(text)}</text>'
