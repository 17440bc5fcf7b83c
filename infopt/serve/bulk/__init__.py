"""Answers a file of prompts, and resumes where an earlier run stopped."""

import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from infopt.serve.bulk.output_file import open_output
from infopt.serve.bulk.rows import JobSettings, Row, by_prefix, keyed_row
from infopt.support.files import user_path
from infopt.support.progress import Progress

_log = logging.getLogger("infopt")


@dataclass(frozen=True)
class Summary:
    rows: int
    resumed: int
    """Rows that an earlier run had answered."""
    failed: int


def run_job(
    lines: dict[int, str],
    output: Path,
    settings: JobSettings,
    answer: Callable[[list[Row]], Iterator[str]],
    progress: Progress,
) -> Summary:
    """`answer` gives an output line for each row, in any order. It is not called if nothing is left to do."""
    rows, output = [keyed_row(number, text, settings) for number, text in lines.items()], user_path(output).resolve()
    with open_output(output, rows) as file:
        left = by_prefix(file.unanswered)
        if len(left) < len(rows):
            progress.say(f"{len(rows) - len(left):,} of {len(rows):,} rows are in {output} already.")
        if left:
            answers = answer(left)
            file.append(next(answers))  # So that messages from loading the model precede the progress bar.
            for _ in progress.track(left[1:], "Answering"):
                file.append(next(answers))
        if errors := file.finish():
            _log.warning("The first error is on line %d: %s", *errors[0])
        return Summary(len(rows), len(rows) - len(left), len(errors))
