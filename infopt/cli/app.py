"""The commands, gathered into one program."""

import importlib
import logging
import sys
from collections.abc import Iterable

import typer

from infopt.cli.display import NoticeHandler
from infopt.support.version import VERSION

_COMMANDS = {
    "compile": "compiling:compile_model",
    "run": "running:run",
    "chat": "chat:chat",
    "embed": "encoding:embed",
    "rerank": "encoding:rerank",
    "transcribe": "transcribing:transcribe",
    "serve": "serving:serve",
    "batch": "serving:batch",
    "bench": "measuring:bench",
    "eval": "measuring:evaluate",
    "export": "exporting:export",
    "bundle": "bundling:bundle",
    "inspect": "compiling:inspect",
    "passes": "compiling:passes",
    "cache": "compiling:cache",
}


def _print_version(asked: bool) -> None:
    if asked:
        print(f"infopt {VERSION}")
        raise typer.Exit


def _program(
    version: bool = typer.Option(False, "--version", callback=_print_version, is_eager=True, help="Print the version."),
) -> None:
    """Compile Hugging Face language models into faster ones, and run them."""


def make_app(names: Iterable[str] = _COMMANDS) -> typer.Typer:
    app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
    app.callback()(_program)
    for name in names:
        module, _, function = _COMMANDS[name].partition(":")
        app.command(name)(getattr(importlib.import_module(f"infopt.cli.{module}"), function))
    return app


def run() -> None:
    """Only the command that was asked for is imported, for a quick start."""
    logging.getLogger("infopt").addHandler(NoticeHandler())
    make_app(_COMMANDS.keys() & sys.argv[1:2] or _COMMANDS)(prog_name="infopt")
