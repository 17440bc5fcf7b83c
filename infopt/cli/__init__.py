"""The command line. Results go to stdout and progress to stderr; a user's mistake exits 2 without a traceback."""

import logging
import signal
import sys
from types import FrameType

import typer

from infopt.cli import compiling, running
from infopt.cli.display import NoticeHandler
from infopt.errors import InfoptError
from infopt.version import VERSION

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
app.command("compile")(compiling.compile_model)
app.command("run")(running.run)
app.command("chat")(running.chat)
app.command("bench")(running.bench)
app.command("inspect")(compiling.inspect)
app.command("passes")(compiling.passes)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"infopt {VERSION}")
        raise typer.Exit


@app.callback()
def _(
    version: bool = typer.Option(False, "--version", callback=_print_version, is_eager=True, help="Print the version."),
) -> None:
    """Compile Hugging Face language models into faster ones, and run them."""


class _Interrupted(BaseException):
    """Unwinds like KeyboardInterrupt, so partial output is cleaned up, but typer does not swallow it."""


def _interrupt(number: int, _: FrameType | None) -> None:
    raise _Interrupted(number)


def main() -> None:
    logging.getLogger("infopt").addHandler(NoticeHandler())
    signal.signal(signal.SIGINT, _interrupt)
    signal.signal(signal.SIGTERM, _interrupt)
    try:
        app(prog_name="infopt")
    except InfoptError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
    except _Interrupted as interruption:
        print("\nInterrupted.", file=sys.stderr)
        sys.exit(128 + interruption.args[0])
