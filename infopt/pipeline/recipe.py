"""Turns what users write (a SPEC string, a list, a YAML or JSON file) into checked passes in the order they run."""

from collections.abc import Mapping, Sequence
from typing import Any

import yaml

from infopt import plugins
from infopt.errors import UsageError
from infopt.files import PathLike, read_text
from infopt.pipeline.base import Pass

DEFAULT_PASSES = "quantize:bits=8"
MAX_RECIPE_BYTES = 2**20

Passes = str | Pass | Sequence[str | Pass | Mapping[str, Any]]


def resolve(passes: Passes) -> list[Pass]:
    """Items are SPEC strings, `Pass` objects, or mappings of one pass's name to its options."""
    found: list[Pass] = []
    for item in passes if isinstance(passes, list | tuple) else [passes]:
        match item:
            case Pass():
                found.append(item)
            case str():
                found += _parse(item)
            case Mapping() if len(item) == 1:
                found += [_make(name, options) for name, options in item.items()]
            case _:
                raise UsageError(f"{item!r} is not a pass. Give a name, or one name with its options beneath it.")
    names = [each.name for each in found]
    for name in names:
        if names.count(name) > 1:
            raise UsageError(f"The pass '{name}' is given twice. Give it once, with all of its options.")
    return sorted(found, key=lambda each: (each.stage, each.rank))


def read_recipe(path: PathLike) -> list[Pass]:
    """A file that holds `passes:` and then a SPEC or a list, or holds just the list."""
    text = read_text(path, "recipe", MAX_RECIPE_BYTES)
    try:
        # JSON is YAML, but for the tabs that it may be indented with. Text pasted from a page has no-break spaces.
        recipe = yaml.safe_load(text.expandtabs(2).replace("\N{NO-BREAK SPACE}", " "))
    except yaml.YAMLError as error:
        raise UsageError(f"The recipe {path} is neither YAML nor JSON: {' '.join(str(error).split())}") from None
    if isinstance(recipe, dict) and list(recipe) == ["passes"]:
        recipe = recipe["passes"]
    if not isinstance(recipe, str | list):
        raise UsageError(f"The recipe {path} must have one key, 'passes', that lists the passes.")
    return resolve(recipe)


def _parse(spec: str) -> list[Pass]:
    """Commas go between passes, a colon before each option, and `+` between the items of a list."""
    if spec.strip() == "none":
        return []
    passes = []
    for item in spec.split(","):
        name, *settings = (part.strip() for part in item.split(":"))
        if not name:
            raise UsageError(f"The passes '{spec}' have an empty name. For no passes, write 'none'.")
        options: dict[str, str | list[str]] = {}
        for setting in settings:
            key, _, value = (part.strip() for part in setting.partition("="))
            if not value or key in options:
                raise UsageError(f"Write each option once, as in '{name}:option=value'; '{setting}' is not that.")
            options[key] = value.split("+") if "+" in value else value
        passes.append(_make(name, options))
    return passes


def _make(name: str, options: Any) -> Pass:
    kind = plugins.load("pass", str(name))
    if not isinstance(options, Mapping | None):
        raise UsageError(f"The options of pass '{name}' must be names with values, not {options!r}.")
    return kind(**{str(key).replace("-", "_"): value for key, value in (options or {}).items()})


def spell(value: Any) -> str:
    """An option's value as a SPEC has it. Nothing, or an empty list, is the empty string."""
    if isinstance(value, list | tuple):
        return "+".join(map(spell, value))
    return "" if value is None else str(value).lower() if isinstance(value, bool) else str(value)
