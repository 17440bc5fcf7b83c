"""The command line. Results go to stdout and progress to stderr; a user's mistake exits 2 without a traceback."""

import gc
import io
import os
import signal
import sys
from pathlib import Path
from types import FrameType

from infopt.errors import InfoptError


class _Interrupted(BaseException):
    """Unwinds like KeyboardInterrupt, so partial output is cleaned up, but typer does not swallow it."""


def _interrupt(number: int, _: FrameType | None) -> None:
    raise _Interrupted(number)


def main() -> None:
    # For a quick start: imports make no garbage, and pydantic would read every installed package to look for plugins.
    gc.set_threshold(100_000)
    os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "true")
    if Path("/sys/kernel/mm/transparent_hugepage").is_dir():  # Page faults in torch's large tensors slow calibration.
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    for stream in (sys.stdin, sys.stdout):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="replace")  # A model may say what the terminal's encoding cannot.
    try:
        signal.signal(signal.SIGINT, _interrupt)
        signal.signal(signal.SIGTERM, _interrupt)
        from infopt.cli.app import run  # Imports take long enough to be interrupted.

        try:
            run()
        finally:
            sys.stdout.flush()
    except (InfoptError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # If stdout is what failed, do not fail on it again at exit.
        sys.exit(2)
    except _Interrupted as interruption:
        print("\nInterrupted.", file=sys.stderr)
        sys.exit(128 + interruption.args[0])
