"""What the commands print: progress bars and notices on stderr, tables and JSON on stdout.

rich is imported only where something is drawn, since a command that draws nothing should not wait for it.
"""

import dataclasses
import json
import logging
import sys
import time
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

import typer

from infopt.support.progress import Progress

if TYPE_CHECKING:
    import rich.progress
    from rich.table import Table

T = TypeVar("T")

Folder = Annotated[Path, typer.Argument(metavar="DIR", help="An artifact.")]
Backend = Annotated[str, typer.Option(help="tvm or ort; auto is the one that the artifact was compiled for.")]
Rebuild = Annotated[bool, typer.Option("--rebuild", help="Ignore the artifact's native code, and build it again.")]
Draft = Annotated[Path | None, typer.Option(metavar="DIR", help="A smaller model's artifact, to draft tokens.")]
JsonFlag = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
Threads = Annotated[int | None, typer.Option(help="Threads to use. [default: the physical cores, within a CPU quota]")]
Device = Annotated[str, typer.Option(help="Where the model runs: cpu or cuda.")]
Encoding = Annotated[
    str | None, typer.Option(metavar="NAME", help="The input's encoding, such as cp1252. [default: detected]")
]
CacheMemory = Annotated[
    str | None, typer.Option(metavar="SIZE", help="The most for the key-value cache. [default: 1GiB, or one context]")
]


class NoticeHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        print(f"note: {self.format(record)}", file=sys.stderr)


class Bars(Progress):
    """A live bar on a terminal, and in any case a line with the time taken when each piece of work is done."""

    def track(self, items: Collection[T], description: str) -> Iterator[T]:
        with self._bar(description, len(items)) as bar:
            for item in items:
                yield item
                bar.advance(bar.task_ids[0])

    @contextmanager
    def working(self, description: str) -> Iterator[None]:
        with self._bar(description, None):
            yield

    def say(self, news: str) -> None:
        print(news, file=sys.stderr)

    @contextmanager
    def _bar(self, description: str, total: int | None) -> Iterator["rich.progress.Progress"]:
        import rich.progress
        from rich.console import Console

        console, start = Console(stderr=True), time.perf_counter()
        columns = (*rich.progress.Progress.get_default_columns(), rich.progress.TimeElapsedColumn())
        with rich.progress.Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as bar:
            bar.add_task(description, total=total)
            yield bar
        print(f"{description}: {time.perf_counter() - start:.1f} s", file=sys.stderr)


def print_fields(rows: Iterable[tuple[str, str]]) -> None:
    from rich.table import Table

    table = Table.grid(padding=(0, 2))
    table.add_column(style="bold", no_wrap=True)
    table.add_column(overflow="fold")
    for row in rows:
        table.add_row(*row)
    _print(table)


def print_table(titles: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    """Names, and then figures. Empty columns are left out."""
    from rich.table import Table

    table, shown = Table(box=None, pad_edge=False), [n for n in range(len(titles)) if any(row[n] for row in rows)]
    for column in shown:
        table.add_column(titles[column], justify="right" if column else "left", no_wrap=column > 0, overflow="fold")
    for row in rows:
        table.add_row(*(row[column] for column in shown))
    _print(table)
    print()


def _print(table: "Table") -> None:
    from rich.console import Console

    console = Console(markup=False, highlight=False, width=None if sys.stdout.isatty() else 400)
    with console.capture() as captured:
        console.print(table)
    print("\n".join(line.rstrip() for line in captured.get().splitlines()))


def print_json(result: Any) -> None:
    print(json.dumps(result, indent=2, default=dataclasses.asdict))


def acceptance(proposed: dict[str, int], accepted: dict[str, int]) -> str:
    return ", ".join(f"{name} {accepted.get(name, 0):,} of {count:,}" for name, count in sorted(proposed.items()))
