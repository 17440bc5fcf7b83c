"""Writes a bundle: a folder that runs and serves one artifact without torch, transformers or a compiler."""

import logging
import shutil
import sys
from collections.abc import Sequence
from dataclasses import replace
from importlib import metadata, resources
from pathlib import Path

from pydantic import BaseModel

from infopt.artifact.folder import BUILDS, Artifact
from infopt.artifact.staging import staged
from infopt.compile.building import build_saved
from infopt.compile.bundle.requirements import requirements
from infopt.errors import UsageError
from infopt.runtime.backend import Backend, choose_backend
from infopt.support import installation, plugins
from infopt.support.files import PathLike, user_path
from infopt.support.progress import Progress
from infopt.support.version import VERSION

_log = logging.getLogger("infopt")

MODEL = "model"
_BACKEND = "tvm"
_DOCKER_PLATFORMS = {"x86_64": "amd64", "aarch64": "arm64"}


class BundleManifest(BaseModel, frozen=True):
    """What a bundle says of itself. Its launcher reads `name` and `device`."""

    infopt: str = VERSION
    name: str
    device: str
    architecture: str
    builds: list[str]
    files: list[str]


def write_bundle(
    path: PathLike,
    output: PathLike,
    *,
    cpus: Sequence[str] = (),
    device: str = "cpu",
    arch: str | None = None,
    force: bool = False,
    progress: Progress | None = None,
) -> BundleManifest:
    """With `cpus`, `device` and `arch` as for `optimize`. Every build is made anew, so none is taken on trust."""
    if installation.IS_BUNDLE:
        raise UsageError("Making a bundle needs the compiler, which a bundle does not have. Use a full install.")
    artifact, destination = Artifact.open(path), _checked_destination(output, force)
    if destination.resolve().is_relative_to(artifact.folder) or artifact.folder.is_relative_to(destination.resolve()):
        raise UsageError("The output and the artifact must lie outside each other.")
    backends, progress = bundled_backends(cpus, device, arch), progress or Progress()
    if artifact.manifest.backend != _BACKEND:
        _log.warning("A bundle runs on TVM, so its tokens are those of the artifact with --backend tvm.")
    for drafter, point in plugins.installed("drafter").items():
        if not plugins.is_built_in(point):
            _log.warning("The drafter '%s' is not bundled. To use it, install its package where this runs.", drafter)
    with staged(destination) as folder:
        with progress.working("Copying the runtime"):
            write_runtime(backends[0], folder)
        write_model(artifact, backends, folder / MODEL, progress)
        architecture = backends[0].architecture
        _write_launchers(folder, architecture, artifact.manifest.speech is not None)
        labels = [backend.label for backend in backends]
        name = artifact.folder.name
        record = BundleManifest(
            name=name, device=device, architecture=architecture, builds=labels, files=_files(folder)
        )
        (folder / installation.BUNDLE_RECORD).write_text(record.model_dump_json(indent=1), encoding="utf-8")
        _checked_destination(output, force)  # Minutes may have passed.
    return record


def bundled_backends(cpus: Sequence[str], device: str, arch: str | None) -> list[Backend]:
    """The first one's runtime serves them all. A bundle for a GPU has builds for CPUs only if they are named."""
    first, on_cpu = choose_backend(_BACKEND, device, arch), choose_backend(_BACKEND, "cpu")
    backends = on_cpu.for_cpus(cpus or on_cpu.common_cpus()) if device == "cpu" else [first, *on_cpu.for_cpus(cpus)]
    if len(architectures := sorted({backend.architecture for backend in backends})) > 1:
        raise UsageError(f"A bundle is for one architecture, not for {' and '.join(architectures)}. Make one for each.")
    for backend in backends:
        backend.require_build_tools()
    return backends


def write_runtime(backend: Backend, folder: Path) -> None:
    """infopt as if it were installed in `folder`. It is copied whole, since builds are tied to all of its code."""
    for name, path in installation.files().items():
        (copy := folder / "infopt" / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, copy)
    backend.copy_runtime(folder)
    installed, described = metadata.distribution("infopt"), folder / f"infopt-{VERSION}.dist-info"
    described.mkdir()
    (described / "METADATA").write_text(f"Metadata-Version: 2.1\nName: infopt\nVersion: {VERSION}\n", encoding="utf-8")
    (described / "entry_points.txt").write_text(installed.read_text("entry_points.txt") or "", encoding="utf-8")


def write_model(artifact: Artifact, backends: list[Backend], folder: Path, progress: Progress) -> None:
    folder.mkdir(parents=True)
    artifact.copy_program(folder)
    copy = replace(artifact, folder=folder, manifest=artifact.manifest.model_copy(update={"backend": _BACKEND}))
    copy.manifest.write(folder)
    build_saved(copy, {folder / BUILDS / backend.label: backend for backend in backends}, progress)


def _write_launchers(folder: Path, architecture: str, hears_speech: bool) -> None:
    own = resources.files(__name__)
    dockerfile = own.joinpath("Dockerfile.txt").read_text("utf-8")
    python = f"{sys.version_info.major}.{sys.version_info.minor}"
    texts = {
        "__main__.py": resources.files("infopt").joinpath("cli/bundle_launcher.py").read_text("utf-8"),
        "requirements.txt": "".join(f"{line}\n" for line in requirements(hears_speech)),
        "Dockerfile": dockerfile.format(platform=_DOCKER_PLATFORMS[architecture], python=python, version=VERSION),
    }
    for name, text in texts.items():
        (folder / name).write_text(text, encoding="utf-8")


def _files(folder: Path) -> list[str]:
    found = (path.relative_to(folder) for path in folder.rglob("*") if not path.is_dir() or path.is_symlink())
    names = {path.as_posix() for path in found if "__pycache__" not in path.parts and path.name != ".DS_Store"}
    return sorted(names - {installation.BUNDLE_RECORD})


def _checked_destination(path: PathLike, force: bool) -> Path:
    """`path`, if it is absent or empty, or with `force` if it holds an earlier bundle and nothing else."""
    folder = user_path(path)
    if folder.resolve() == Path.cwd():
        raise UsageError("The output cannot be the current folder. Name a folder inside it.")
    if not folder.exists() or (folder.is_dir() and not any(folder.iterdir())):
        return folder
    try:
        record = BundleManifest.model_validate_json((folder / installation.BUNDLE_RECORD).read_bytes())
    except (OSError, ValueError):
        raise UsageError(f"{folder} exists and is not a bundle, so it will not be replaced. Choose another.") from None
    if foreign := sorted({*_files(folder)} - {*record.files}):
        raise UsageError(f"{folder} holds files that replacing it would lose, such as {foreign[0]}. Move them first.")
    if not force:
        raise UsageError(f"{folder} already holds a bundle. Replace it with --force.")
    return folder
