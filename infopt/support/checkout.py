"""In a checkout, passes/ and backends/ lie beside the core. This makes them importable under their installed names."""

import sys
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path

_ROOT = Path(__file__).parents[2]


class _Finder:
    @staticmethod
    def find_spec(name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        return PathFinder.find_spec(name, [str(_ROOT)]) if name in ("infopt.passes", "infopt.backends") else None


def add_sibling_packages() -> None:
    if (_ROOT / "pyproject.toml").is_file() and (_ROOT / "passes").is_dir():
        sys.meta_path.insert(0, _Finder())
