"""Builds stand_in.c under the names of NVIDIA's libraries, and runs Python against them."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

SOURCE = Path(__file__).with_suffix(".c")
_ASKED_BY_INFOPT = {"cuInit", "cuDeviceGet", "cuDevicePrimaryCtxRetain", "cuCtxSetCurrent"}
needs_nvcc = pytest.mark.skipif(not shutil.which("nvcc"), reason="nvcc is not installed")


def _output(*words, **options):
    result = subprocess.run(list(map(str, words)), capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stderr[-3000:]
    return result.stdout


def build(folder, *clients):
    """Fill `folder` with all that these libraries need."""
    names = set(re.findall(r"U (_*cu\w+|\w+_INTERNAL|get[A-Z]\w+)", _output("nm", "-D", *clients)))
    libraries = {"libcuda.so.1", *re.findall(r"\[(lib(?:cu|nv).+)\]", _output("readelf", "-d", *clients))}
    own = {name for name in names if re.match("_*cu(da|[A-Z])", name)} | _ASKED_BY_INFOPT
    runtime, rest = folder / "libcudart.so.13", folder / "rest.c"

    def link(library, functions, *inputs):
        rest.write_text("".join(f"__attribute__((weak)) int {name}(void) {{ return 0; }}\n" for name in functions))
        _output("gcc", "-shared", "-fPIC", f"-Wl,--default-symver,-soname,{library.name}", *inputs, rest, "-o", library)

    _output("nvcc", "-Xcompiler", "-fPIC", "-c", SOURCE, "-o", folder / "stand_in.o")
    link(runtime, own, folder / "stand_in.o")
    for name in libraries - {runtime.name}:
        link(folder / name, names - own, "-Wl,--no-as-needed", runtime)
    return folder


def run(libraries, script, *arguments, packages=""):
    paths = {"LD_LIBRARY_PATH": str(libraries), "PYTHONPATH": str(packages)}
    return _output(sys.executable, Path(__file__).with_name(script), *arguments, env=os.environ | paths)
