"""The commands, gathered into one program."""

import logging

import typer

from infopt.cli import chat, compiling, exporting, measuring, running, serving
from infopt.cli.display import NoticeHandler
from infopt.version import VERSION

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
app.command("compile")(compiling.compile_model)
app.command("run")(running.run)
app.command("chat")(chat.chat)
app.command("serve")(serving.serve)
app.command("batch")(serving.batch)
app.command("bench")(measuring.bench)
app.command("eval")(measuring.evaluate)
app.command("export")(exporting.export)
app.command("inspect")(compiling.inspect)
app.command("passes")(compiling.passes)
app.command("cache")(compiling.cache)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"infopt {VERSION}")
        raise typer.Exit


@app.callback()
def _(
    version: bool = typer.Option(False, "--version", callback=_print_version, is_eager=True, help="Print the version."),
) -> None:
    """Compile Hugging Face language models into faster ones, and run them."""


def run() -> None:
    logging.getLogger("infopt").addHandler(NoticeHandler())
    app(prog_name="infopt")
