"""Nothing that a release offered has gone: its names, arguments, commands, flags, pass options and extras.

At a release, `python -P tests/test_released.py > tests/fixtures/interface-VERSION.txt` records them.
"""

import importlib
import inspect
from importlib import metadata
from pathlib import Path

import pytest
import typer

from infopt.cli.app import make_app

MODULES = ["infopt", "infopt.harness", "infopt.ir", "infopt.passes"]
ALSO_DOCUMENTED = ["infopt.backend.Backend", "infopt.errors.unknown", "infopt.runtime.executor.Executor"]


def arguments(name, function):
    """Each by its name, and by its place if it may be given that way."""
    for place, each in enumerate(inspect.signature(function).parameters.values()):
        if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY) and each.name != "self":
            yield f"{name}({each.name}=)"
            yield from [f"{name}({each.name} at {place})"] * (each.kind is each.POSITIONAL_OR_KEYWORD)


def members(name, thing):
    yield name
    if inspect.isfunction(thing):
        yield from arguments(name, thing)
    elif inspect.isclass(thing):
        for owner in (each for each in thing.__mro__ if each.__module__.startswith("infopt")):
            for member in {*vars(owner), *inspect.get_annotations(owner)}:
                if not member.startswith("_"):
                    yield from members(f"{name}.{member}", getattr(thing, member, None))


def interface():
    names = [f"{module}.{name}" for module in MODULES for name in importlib.import_module(module).__all__]
    for name in names + ALSO_DOCUMENTED:
        module, _, member = name.rpartition(".")
        yield from members(name, getattr(importlib.import_module(module), member))
    for name, command in typer.main.get_command(make_app()).commands.items():
        flags = (flag for each in command.params for flag in each.opts + each.secondary_opts if flag.startswith("-"))
        yield from (f"infopt {name} {flag}" for flag in flags)
    for group in ("infopt.passes", "infopt.backends", "infopt.formats"):
        yield from (f"{group}: {name}" for name in metadata.entry_points(group=group).names)
    yield from (f"infopt[{extra}]" for extra in metadata.metadata("infopt").get_all("Provides-Extra"))


@pytest.mark.parametrize("record", sorted(Path(__file__).parent.glob("fixtures/interface-*")), ids=lambda x: x.stem)
def test_the_interface_of_a_release_is_still_there(record):
    assert sorted(set(record.read_text().splitlines()) - set(interface())) == []


if __name__ == "__main__":
    print(*sorted(set(interface())), sep="\n")
