"""Keeps a backend's build in step with the artifact, the machine and the libraries. Builds are derived data."""

import inspect
import logging
import os
from collections.abc import Callable
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from pydantic import BaseModel

from infopt.artifact.checksums import Checksum
from infopt.artifact.folder import BUILDS, STAMP, Artifact
from infopt.artifact.hub import is_fetched
from infopt.artifact.staging import lock_for
from infopt.errors import ArtifactError
from infopt.runtime.backend import Backend
from infopt.support import installation, plugins
from infopt.support.cache import cache_folder
from infopt.support.hashing import code_digest, content_key
from infopt.support.progress import Progress
from infopt.support.version import VERSION

if TYPE_CHECKING:
    from infopt.ir import Program

_log = logging.getLogger("infopt")


@dataclass(frozen=True)
class Build:
    backend: Backend
    """The one that made it, which may be a substitute for the one that was asked for."""
    folder: Path


class Stamp(BaseModel):
    fingerprint: dict[str, str]
    files: dict[str, Checksum]


def existing_build(artifact: Artifact, backend: Backend) -> Build | None:
    """The best that is good here: one made for this very machine, or else one for a CPU target that fits it."""
    builds = [Build(backend, _cached(artifact, backend))]
    if not is_fetched(artifact.folder):
        own, *substitutes = (Build(each, _own(artifact, each)) for each in (backend, *backend.substitutes()))
        builds = [own, *builds, *substitutes]
    return next((build for build in builds if _unusable(artifact, build.backend, build.folder) is None), None)


def current_build(artifact: Artifact, backend: Backend, rebuild: bool = False) -> Build:
    """A build that is good here, made now if there is none."""
    if not rebuild and (build := existing_build(artifact, backend)):
        return build
    own = _own(artifact, backend)
    reason = "a rebuild was asked for" if rebuild else _why_none_is_usable(artifact, backend)
    if installation.IS_BUNDLE:
        raise ArtifactError(f"This bundle cannot run {artifact.folder}: {reason}. Make the bundle again.")
    if find_spec("torch") is None:
        raise ArtifactError(f"{artifact.folder} needs a new {backend.label} build, since {reason}. Install torch.")

    from infopt.compile.building import build_saved

    is_writable = all(os.access(folder, os.W_OK) for folder in (artifact.folder, own.parent) if folder.exists())
    # What a link leads to is not ours to replace.
    destination = (
        own if is_writable and own.resolve() == own and not is_fetched(artifact.folder) else _cached(artifact, backend)
    )
    with lock_for(destination):
        if rebuild or _unusable(artifact, backend, destination):  # Another process may have just made it.
            _log.warning("Building for %s in %s, since %s.", backend.label, destination, reason)
            build_saved(artifact, {destination: backend}, Progress())
    return Build(backend, destination)


def rewritten_build(
    artifact: Artifact, backend: Backend, key: str, rewrite: Callable[["Program"], None], rebuild: bool
) -> Build:
    """Of the program after a `rewrite`, for which `key` stands. It is kept in the cache, and never in the artifact."""
    from infopt.compile.building import build_saved

    destination = _cached(artifact, backend, key)
    with lock_for(destination):
        if rebuild or _unusable(artifact, backend, destination):
            build_saved(artifact, {destination: backend}, Progress(), rewrite)
    return Build(backend, destination)


def _own(artifact: Artifact, backend: Backend) -> Path:
    return artifact.folder.resolve() / BUILDS / backend.label


def _cached(artifact: Artifact, backend: Backend, *keys: str) -> Path:
    return cache_folder() / "builds" / content_key([repr(fingerprint(artifact, backend)), *keys])[:32]


def fingerprint(artifact: Artifact, backend: Backend) -> dict[str, str]:
    code = f"{VERSION} {_code_digest(backend.name)}"
    return {"program": artifact.digest, "infopt version": code, "backend": backend.label, **backend.fingerprint()}


def _code_digest(name: str) -> str:
    """Of all that a build goes through: the core, the fusions and the backend, which may be another package's."""
    kind, digests = plugins.load("backend", name), [installation.digest()]
    if not kind.__module__.startswith("infopt."):
        module = Path(inspect.getfile(kind))
        digests.append(code_digest(module.parent) if module.name == "__init__.py" else module.read_bytes().hex())
    return content_key(digests)[:12]


def _why_none_is_usable(artifact: Artifact, backend: Backend) -> str:
    if is_fetched(artifact.folder):
        return "builds from the Hub are not trusted"
    labels = artifact.build_labels
    for candidate in (backend, *backend.substitutes()):
        if candidate.label in labels and (reason := _unusable(artifact, candidate, _own(artifact, candidate))):
            return reason
    others = f", only for {', '.join(labels)}" if labels else ""
    return backend.misfit(labels) or f"it has no build for {backend.label}{others}"


def _unusable(artifact: Artifact, backend: Backend, folder: Path) -> str | None:
    """Why the build in `folder` cannot be used, if it cannot."""
    try:
        stamp = Stamp.model_validate_json((folder / STAMP).read_bytes())
    except (OSError, ValueError):
        return f"the build's {STAMP} cannot be read"
    for key, value in fingerprint(artifact, backend).items():
        if stamp.fingerprint.get(key) != value:
            return f"the artifact's build is for another {key}"
    for name, checksum in stamp.files.items():
        if fault := checksum.fault(folder / name):
            return f"the build's {name} {fault}"
    return None
