"""Prints a compile's report, and a dry run's forecasts."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from infopt.cli.display import print_fields, print_table
from infopt.compile.report.contents import CompileReport, Findings, ReportRow
from infopt.support.units import mebibytes, nats

if TYPE_CHECKING:
    from infopt.compile.forecast import Forecast


def print_report(report: CompileReport) -> None:
    if report.measure:
        for title, listed in (("Tried", report.tried), ("After", report.rows)):
            if listed:
                print_table((title, "Weights", report.measure.capitalize(), "Texts/s"), [*map(_encoder_row, listed)])
        return
    if report.tried:
        print_table(("Tried", "Weights", "KL"), [(row.passes, mebibytes(row.size), _kl(row)) for row in report.tried])
    if report.search and report.measured:
        _print_search(report.search, report.measured.start_tokens_per_second)
    rows = [(row.passes, mebibytes(row.size), _kl(row), _speed(row)) for row in report.rows]
    print_table(("After", "Weights", "KL", "Tokens/s"), rows)


def _encoder_row(row: ReportRow) -> tuple[str, ...]:
    agreement = "" if row.agreement is None else f"{row.agreement:.4f}"
    return row.passes, mebibytes(row.size), agreement, f"{row.texts_per_second:,.0f}" if row.texts_per_second else ""


def _kl(row: ReportRow) -> str:
    """What a pass added is shown too, since it may come from longer texts."""
    total = nats(row.kl) if row.kl is not None else "" if row.graph_kl is None else f"{nats(row.graph_kl)} (graph)"
    return ", ".join(filter(None, [total, "" if row.added_kl is None else f"{nats(row.added_kl)} (added)"]))


def _speed(row: ReportRow) -> str:
    return f"{'(slower) ' * row.is_slower}{row.tokens_per_second:,.1f}" if row.tokens_per_second else ""


def _print_search(search: Findings, level: float) -> None:
    rows = [
        (
            each.passes,
            mebibytes(each.size),
            f"{nats(each.kl)} ± {nats(each.kl_error)}",
            f"{level * each.speed:,.1f}",
            "" if each.fits else "over",
        )
        for each in search.finalists
    ]
    print_table(("Tried", "Weights", "KL", "Tokens/s", "Budget"), rows)
    for name, gain in search.drafter_gains.items():
        print(f"Answers came {gain:.2f} times as fast with {name}.\n")
    if search.left_out:
        print_fields([("Left out", ""), *((f"  {name}", reason) for name, reason in search.left_out.items())])
        print()


def print_forecasts(forecasts: Sequence["Forecast"]) -> None:
    context = forecasts[0].max_context
    rows = [
        (
            each.passes,
            mebibytes(each.predicted_size),
            mebibytes(each.predicted_cache_bytes_per_token * context),
            f"{each.predicted_peak_compile_bytes / 2**30:,.1f} GiB",
            f"{each.predicted_tokens_per_second:,.0f}" if each.predicted_tokens_per_second else "",
        )
        for each in forecasts
    ]
    print_table(("Predicted for", "Weights", f"Cache of {context:,} tokens", "Memory to compile", "Tokens/s"), rows)
    print("These are predictions, with speed that of decoding without speculation. Nothing was written.")
    if len(forecasts) > 1:
        print("What 'auto' chooses depends on the weights. These recipes show its range.")
    if unforeseen := forecasts[0].unforeseen:
        print(f"Not counted, since they do not say what they change: {', '.join(unforeseen)}.")
