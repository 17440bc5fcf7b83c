"""Copies TVM's runtime libraries into a bundle, from the installed packages or from another architecture's wheels."""

import shutil
import subprocess
import sys
import tempfile
import zipfile
from importlib import metadata
from pathlib import Path

from infopt.errors import InfoptError
from infopt.support.cpus import host_architecture

from . import libraries

_DISTRIBUTIONS = {"tvm": "apache-tvm", "tvm_ffi": "apache-tvm-ffi"}


def copy_runtime(bundle: Path, architecture: str) -> None:
    target = bundle.joinpath(*__package__.split("."), libraries.BUNDLED.name)
    target.mkdir()
    (target / libraries.VERSION_FILE).write_text(libraries.tvm_version(), encoding="utf-8")
    for notice in ("LICENSE", "NOTICE"):
        shutil.copyfile(libraries.package_folder("tvm") / notice, target / notice)
    for name, package in libraries.PACKAGES.items():
        if architecture == host_architecture():
            shutil.copyfile(libraries.installed_path(name), target / libraries.installed_path(name).name)
        else:
            _extract(_DISTRIBUTIONS[package], architecture, f"{package}/lib/lib{name}.so", target)


def _extract(distribution: str, architecture: str, member: str, target: Path) -> None:
    """From the Linux wheel of the version that is installed here, which pip fetches."""
    wanted = f"{distribution}=={metadata.version(distribution)}"
    platforms = [f"--platform={tag}_{architecture}" for tag in ("manylinux_2_28", "manylinux2014")]
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "pip", "download", "--no-deps", "--only-binary=:all:", *platforms, wanted]
        result = subprocess.run([*command, "--dest", folder], capture_output=True, text=True)
        if result.returncode:
            cause = result.stderr.strip().rpartition("\n")[2]
            raise InfoptError(f"pip could not fetch the {architecture} wheel of {wanted}: {cause}")
        with zipfile.ZipFile(next(Path(folder).glob("*.whl"))) as wheel:
            (target / Path(member).name).write_bytes(wheel.read(member))
