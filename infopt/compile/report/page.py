"""Saves a report in its artifact, as JSON and as a page that needs no other file and runs no script."""

from importlib import resources
from pathlib import Path

import jinja2

from infopt.artifact.folder import REPORT_DATA, REPORT_PAGE
from infopt.compile.report import charts
from infopt.compile.report.contents import CompileReport
from infopt.support.units import mebibytes, nats


def write_report(report: CompileReport, folder: Path) -> None:
    (folder / REPORT_DATA).write_text(report.model_dump_json(indent=1) + "\n", encoding="utf-8")
    (folder / REPORT_PAGE).write_text(render(report), encoding="utf-8")


def render(report: CompileReport) -> str:
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {"mebibytes": mebibytes, "nats": nats}
    template = environment.from_string(resources.files(__package__).joinpath("page.html").read_text("utf-8"))
    measured = report.measured
    return template.render(
        report=report,
        frame=charts,
        frontier=measured and charts.frontier_chart(report, measured.start_tokens_per_second),
        roofline=measured and measured.roof and charts.roofline_chart(measured.roof),
    )
