import io
import sys

import pytest

from infopt.cli.app import make_app


@pytest.fixture
def cli(capsys, monkeypatch):
    """Runs a command in this process, and returns what it printed."""

    def run(*words, stdin=b""):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin), encoding="utf-8"))
        capsys.readouterr()
        make_app()([str(word) for word in words], standalone_mode=False)
        return capsys.readouterr()

    return run
