"""Finds passes, backends and export formats through entry points, infopt's own and other packages' alike."""

from functools import cache
from importlib.metadata import EntryPoint, distributions, entry_points
from typing import Any, Literal

from infopt.errors import InfoptError, first_line, unknown

Kind = Literal["pass", "backend", "format"]
_GROUPS = {"pass": "infopt.passes", "backend": "infopt.backends", "format": "infopt.formats"}


@cache
def installed(kind: Kind) -> dict[str, EntryPoint]:
    found = {point.name: point for point in entry_points(group=_GROUPS[kind])}
    if not found:
        raise InfoptError(f"No {kind} is registered, so infopt is not installed. Run `pip install .` in its folder.")
    return found


@cache
def _built_in(kind: Kind) -> dict[str, EntryPoint]:
    """Much quicker to find than all, for which every installed package is read."""
    own = (point for each in distributions(name="infopt") for point in each.entry_points)
    return {point.name: point for point in own if point.group == _GROUPS[kind]}


def load(kind: Kind, name: str) -> Any:
    """The class registered under `name`."""
    if (point := _built_in(kind).get(name) or installed(kind).get(name)) is None:
        raise unknown(kind, name, installed(kind))
    try:
        return point.load()
    except (ImportError, AttributeError) as error:
        raise InfoptError(f"The {kind} '{name}' is registered but cannot be imported: {first_line(error)}") from error
