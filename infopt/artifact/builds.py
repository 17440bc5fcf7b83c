"""Keeps a backend's build in step with the artifact, the machine and the libraries. Builds are derived data."""

import inspect
import logging
import os
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from pydantic import BaseModel

from infopt import plugins
from infopt.artifact.checksums import Checksum
from infopt.artifact.folder import BUILDS, STAMP, Artifact
from infopt.artifact.manifest import damaged
from infopt.artifact.staging import lock_for, staged
from infopt.backend import Backend, Sample
from infopt.cache import cache_folder, code_digest, content_key
from infopt.errors import ArtifactError
from infopt.progress import Progress
from infopt.version import VERSION

if TYPE_CHECKING:
    from infopt.ir import Program

_log = logging.getLogger("infopt")


class _Stamp(BaseModel):
    fingerprint: dict[str, str]
    files: dict[str, Checksum]


def write_build(
    artifact: Artifact, backend: Backend, fused: "Program", folder: Path, sample: Sample, progress: Progress
) -> None:
    backend.build(fused, folder, sample, progress)
    files = {path.name: Checksum.of(path) for path in sorted(folder.iterdir())}
    stamp = _Stamp(fingerprint=_fingerprint(artifact, backend), files=files)
    (folder / STAMP).write_text(stamp.model_dump_json(indent=1), encoding="utf-8")


def current_build(artifact: Artifact, backend: Backend, rebuild: bool = False) -> Path:
    """The folder of a build that is good here, made now if there is none."""
    wanted = _fingerprint(artifact, backend)
    own = artifact.folder.resolve() / BUILDS / backend.label
    cached = cache_folder() / "builds" / content_key([repr(wanted)])[:32]
    reason = "a rebuild was asked for" if rebuild else _unusable(own, wanted)
    if reason is None:
        return own
    if not rebuild and _unusable(cached, wanted) is None:
        return cached
    if find_spec("torch") is None:
        raise ArtifactError(
            f"{artifact.folder} needs a new {backend.label} build ({reason}). Install torch to make it."
        )

    is_writable = all(os.access(folder, os.W_OK) for folder in (artifact.folder, own.parent) if folder.exists())
    # What a link leads to is not ours to replace.
    destination = own if is_writable and own.resolve() == own else cached
    with lock_for(destination):
        if rebuild or _unusable(destination, wanted):  # Another process may have just made it.
            _log.warning("Building for %s in %s, since %s.", backend.label, destination, reason)
            _build_again(artifact, backend, destination)
    return destination


def _build_again(artifact: Artifact, backend: Backend, destination: Path) -> None:
    from infopt.artifact.programs import read_program
    from infopt.calibration import Calibration
    from infopt.ir.analysis import signature
    from infopt.pipeline.run import fuse

    program = read_program(artifact.folder)
    if signature(program) != artifact.manifest.signature:
        raise damaged(artifact.folder, "the sizes in its manifest are not those of its graphs")
    sample = partial(Calibration(None).at_hand, artifact.text_files, program, artifact.manifest.seed)
    with staged(destination) as folder:
        write_build(artifact, backend, fuse(program), folder, sample, Progress())


def _fingerprint(artifact: Artifact, backend: Backend) -> dict[str, str]:
    code = f"{VERSION} {_code_digest(backend.name)}"
    return {"program": artifact.digest, "infopt version": code, "backend": backend.label, **backend.fingerprint()}


def _code_digest(name: str) -> str:
    """A hash of a backend's source, so that installs from different commits never share a build."""
    module = Path(inspect.getfile(plugins.load("backend", name)))
    is_package = module.name == "__init__.py"
    return (code_digest(module.parent) if is_package else content_key([module.read_bytes()]))[:12]


def _unusable(folder: Path, wanted: dict[str, str]) -> str | None:
    """Why the build in `folder` cannot be used, if it cannot."""
    try:
        stamp = _Stamp.model_validate_json((folder / STAMP).read_bytes())
    except (OSError, ValueError):
        return "the artifact has no such build"
    for key, value in wanted.items():
        if stamp.fingerprint.get(key) != value:
            return f"the artifact's build is for another {key}"
    for name, checksum in stamp.files.items():
        if fault := checksum.fault(folder / name):
            return f"the build's {name} {fault}"
    return None
