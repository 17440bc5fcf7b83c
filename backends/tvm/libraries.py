"""Finds and loads TVM's shared libraries, in a bundle's own folder or where pip has put them."""

import ctypes
import sys
from functools import cache
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

from infopt.errors import InfoptError

BUNDLED = Path(__file__).with_name("lib")
"""Exists only in a bundle, which has no TVM package."""
VERSION_FILE = "VERSION"
PACKAGES = {"tvm_ffi": "tvm_ffi", "tvm_runtime": "tvm"}
"""The package whose `lib` folder has each library."""

_FILE_NAME = {"win32": "{}.dll", "darwin": "lib{}.dylib"}.get(sys.platform, "lib{}.so")


@cache
def tvm_version() -> str:
    return (BUNDLED / VERSION_FILE).read_text("utf-8") if BUNDLED.is_dir() else metadata.version("apache-tvm")


def package_folder(package: str) -> Path:
    """Found without importing the package."""
    if not ((spec := find_spec(package)) and spec.origin):
        raise InfoptError(f"The package '{package}' is not installed. Run `pip install .` in infopt's folder.")
    return Path(spec.origin).parent


def installed_path(name: str) -> Path:
    return package_folder(PACKAGES[name]) / "lib" / _FILE_NAME.format(name)


@cache
def load(name: str) -> ctypes.CDLL:
    """A later `import tvm` finds it loaded, and shares it."""
    path = BUNDLED / _FILE_NAME.format(name) if BUNDLED.is_dir() else installed_path(name)
    return ctypes.CDLL(str(path), ctypes.RTLD_GLOBAL)
