"""infopt's own files, whether they are a checkout, an installed wheel or part of a bundle."""

import os
from functools import cache
from pathlib import Path

from infopt.support.hashing import content_key

BUNDLE_RECORD = "bundle.json"

_CORE = Path(__file__).parents[1]
IS_BUNDLE = (_CORE.parent / BUNDLE_RECORD).is_file()
"""A bundle runs the builds that it came with, and makes none."""

_CODE, _DATA = (".py", ".ll", ".cuh", ".json"), (".txt", ".html", ".typed")


def files() -> dict[str, Path]:
    """By their paths within the installed package. In a checkout, passes/ and backends/ lie beside the core."""
    return {name: Path(path) for name, path in _files(_CODE + _DATA).items()}


@cache
def digest() -> str:
    """Of all the code, so that a change to any of it shows. It is the same in a checkout, a wheel and a bundle."""
    code = sorted(_files(_CODE).items())
    return content_key(part for name, path in code for part in (name, Path(path).read_bytes()))


def _files(suffixes: tuple[str, ...]) -> dict[str, str]:
    """Without pathlib, which would take longer than the hashing does."""
    beside = {f"{name}/": _CORE.with_name(name) for name in ("passes", "backends") if not (_CORE / name).is_dir()}
    found = {}
    for prefix, root in ({"": _CORE} | beside).items():
        for folder, subfolders, names in os.walk(root):
            subfolders[:] = [name for name in subfolders if name != "__pycache__"]
            for path in (f"{folder}{os.sep}{name}" for name in names if name.endswith(suffixes)):
                found[prefix + path.removeprefix(f"{root}{os.sep}").replace(os.sep, "/")] = path
    return found
