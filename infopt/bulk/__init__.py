"""Answers a file of prompts, and takes up again where an earlier run stopped."""

import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from infopt.bulk.ledger import open_ledger
from infopt.bulk.rows import Row, Settings, by_prefix, read_rows
from infopt.errors import UsageError
from infopt.files import user_path
from infopt.progress import Progress

_log = logging.getLogger("infopt")


@dataclass(frozen=True)
class Summary:
    rows: int
    resumed: int
    """Those that an earlier run had answered."""
    failed: int


def run_job(
    source: Path,
    output: Path,
    settings: Settings,
    answer: Callable[[list[Row]], Iterator[str]],
    progress: Progress,
    encoding: str | None = None,
) -> Summary:
    """`answer` gives an output line for each row, in any order. It is not called if nothing is left to do."""
    rows, output = read_rows(source, settings, encoding), user_path(output).resolve()
    if output.exists() and output.samefile(user_path(source)):
        raise UsageError("The output cannot be the input file.")
    with open_ledger(output, rows) as ledger:
        left = by_prefix(ledger.unanswered)
        if len(left) < len(rows):
            progress.say(f"{len(rows) - len(left):,} of {len(rows):,} rows are in {output} already.")
        if left:
            lines = answer(left)
            ledger.append(next(lines))  # Whatever loading the model has to say comes before the bar.
            for _ in progress.track(left[1:], "Answering"):
                ledger.append(next(lines))
        if errors := ledger.finish():
            _log.warning("The first error is on line %d: %s", *errors[0])
        return Summary(len(rows), len(rows) - len(left), len(errors))
