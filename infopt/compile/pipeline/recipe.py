"""Turns what users write (a SPEC string, a list, a YAML or JSON file) into checked passes in the order they run."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import yaml

from infopt.artifact.manifest import PassReport
from infopt.compile.pipeline.auto import PRESETS, Auto
from infopt.compile.pipeline.base import Pass
from infopt.errors import UsageError, unknown
from infopt.support import plugins
from infopt.support.files import PathLike, read_text

DEFAULT_PASSES = "quantize:bits=8"
MAX_RECIPE_BYTES = 2**20

Step = Pass | Auto
Passes = str | Step | Sequence[str | Step | Mapping[str, Any]]


def installed_passes() -> list[type[Pass]]:
    """In the order that they run."""
    kinds = [plugins.load("pass", name) for name in plugins.installed("pass")]
    return sorted(kinds, key=lambda kind: (kind.stage, kind.rank))


def resolve(passes: Passes) -> list[Step]:
    """Items are SPEC strings, `Pass` objects, or mappings of one pass's name to its options."""
    found: list[Step] = []
    for item in passes if isinstance(passes, list | tuple) else [passes]:
        match item:
            case Pass() | Auto():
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


class Recipe(NamedTuple):
    steps: list[Step]
    holds_out: bool = False
    """Whether to keep from the passes the calibration data that a search kept to measure on."""


def read_recipe(path: PathLike) -> Recipe:
    """A file that holds `passes:` and then a SPEC or a list, or holds just the list."""
    text = read_text(path, "recipe", MAX_RECIPE_BYTES)
    try:
        # JSON is YAML, but for the tabs that it may be indented with. Text pasted from a page has no-break spaces.
        recipe = yaml.safe_load(text.expandtabs(2).replace("\N{NO-BREAK SPACE}", " "))
    except yaml.YAMLError as error:
        raise UsageError(f"The recipe {path} is neither YAML nor JSON: {' '.join(str(error).split())}") from None
    holds_out = isinstance(recipe, dict) and isinstance(recipe.get("hold_out"), bool) and recipe.pop("hold_out")
    if isinstance(recipe, dict) and list(recipe) == ["passes"]:
        recipe = recipe["passes"]
    if not isinstance(recipe, str | list):
        raise UsageError(f"The recipe {path} must have one key, 'passes', that lists the passes.")
    return Recipe(resolve(recipe), holds_out)


def _parse(spec: str) -> list[Step]:
    """Commas go between passes, a colon before each option, and `+` between the items of a list."""
    if spec.strip() == "none":
        return []
    passes = []
    for item in spec.split(","):
        name, *settings = (part.strip() for part in item.split(":"))
        if not name:
            raise UsageError(f"The passes '{spec}' have an empty name. For no passes, write 'none'.")
        if name == Auto.name and settings and settings[0] in PRESETS:
            name = settings.pop(0)
        options: dict[str, str | list[str]] = {}
        for setting in settings:
            key, _, value = (part.strip() for part in setting.partition("="))
            if not value or key in options:
                raise UsageError(f"Write each option once, as in '{name}:option=value'; '{setting}' is not that.")
            options[key] = value.split("+") if "+" in value else value
        passes.append(_make(name, options))
    return passes


def _make(name: str, options: Any) -> Step:
    if not isinstance(options, Mapping | None):
        raise UsageError(f"The options of pass '{name}' must be names with values, not {options!r}.")
    given = {str(key).replace("-", "_"): value for key, value in (options or {}).items()}
    if name in PRESETS:
        given.setdefault("max_kl", PRESETS[name])
    if name in (Auto.name, *PRESETS):
        return Auto(**given)
    if name not in plugins.installed("pass"):
        raise unknown("pass", str(name), [*plugins.installed("pass"), Auto.name, *PRESETS])
    return plugins.load("pass", name)(**given)


def spec(passes: Iterable[Pass]) -> str:
    """The SPEC for these, without the options that are at their defaults."""
    return _join((each.name, each.model_dump(mode="json", exclude_defaults=True)) for each in passes)


def resolved_spec(done: Iterable[PassReport]) -> str:
    return _join((each.name, each.options) for each in done)


def _join(steps: Iterable[tuple[str, Mapping[str, Any]]]) -> str:
    def spelled(name: str, options: Mapping[str, Any]) -> str:
        return ":".join([name, *(f"{key}={text}" for key, value in options.items() if (text := spell(value)))])

    return ",".join(spelled(*step) for step in steps) or "none"


def recipe_text(done: Iterable[PassReport], holds_out: bool, settings: str) -> str:
    """A file that `read_recipe` reads. `settings` are the flags that the weights also depend on."""
    recipe = {"passes": [{each.name: each.options} for each in done]} | ({"hold_out": True} if holds_out else {})
    remark = f"# For the same weights, compile the same model on the same data with --recipe and {settings}\n"
    return remark + yaml.safe_dump(recipe, sort_keys=False)


def spell(value: Any) -> str:
    """An option's value as a SPEC has it. Nothing, or an empty list, is the empty string."""
    if isinstance(value, list | tuple):
        return "+".join(map(spell, value))
    return "" if value is None else str(value).lower() if isinstance(value, bool) else str(value)
