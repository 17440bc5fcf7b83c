"""Finds passes, backends, drafters, strategies and export formats through entry points, infopt's and others'."""

from functools import cache
from importlib.metadata import EntryPoint, distributions
from typing import Any, Literal

from infopt.errors import InfoptError, first_line, unknown

Kind = Literal["pass", "backend", "drafter", "format", "strategy"]
_GROUPS = {
    "pass": "infopt.passes",
    "backend": "infopt.backends",
    "drafter": "infopt.drafters",
    "format": "infopt.formats",
    "strategy": "infopt.strategies",
}


@cache
def installed(kind: Kind) -> dict[str, EntryPoint]:
    found: dict[str, EntryPoint] = {}
    for point in _entry_points():
        if point.group == _GROUPS[kind]:
            found.setdefault(point.name, point)
    if not found:
        raise InfoptError(f"No {kind} is registered, so infopt is not installed. Run `pip install .` in its folder.")
    return found


def is_built_in(point: EntryPoint) -> bool:
    return point.value.startswith("infopt.")


@cache
def _entry_points() -> list[EntryPoint]:
    """infopt's come first, so that no other package replaces one.

    Every load calls this. `importlib.metadata.entry_points` would take twice as long, since it parses each package's.
    """
    # Only the first infopt counts: a bundle hides an installed one, which may be a version with other entry points.
    own = next(iter(distributions(name="infopt")), None)
    packages = (each for each in distributions() if "[infopt." in (each.read_text("entry_points.txt") or ""))
    others = [point for package in packages for point in package.entry_points if not is_built_in(point)]
    return [*(own.entry_points if own else ()), *others]


def load(kind: Kind, name: str) -> Any:
    """The class registered under `name`."""
    if (point := installed(kind).get(name)) is None:
        raise unknown(kind, name, installed(kind))
    try:
        return point.load()
    except (ImportError, AttributeError) as error:
        raise InfoptError(f"The {kind} '{name}' is registered but cannot be imported: {first_line(error)}") from error
