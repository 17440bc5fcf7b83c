"""Sends artifacts to workers through Ray's object store, so that they need no shared disk.

Builds are not sent. Each node builds for its own CPU, and caches the result.
"""

import socket
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Self

import ray

from infopt.artifact.folder import Artifact
from infopt.artifact.manifest import MANIFEST
from infopt.artifact.staging import lock_for, staged
from infopt.errors import ArtifactError, UsageError
from infopt.runtime.loading import load
from infopt.runtime.model import Model
from infopt.support.cache import cache_folder
from infopt.support.hashing import content_key
from infopt.support.version import VERSION

_PIECE_BYTES = 64 * 2**20


@dataclass(frozen=True)
class _StoredArtifact:
    key: str
    files: dict[str, list[Any]]
    """References to each file's pieces."""

    @classmethod
    def of(cls, path: Path) -> Self:
        artifact, files = Artifact.open(path), {}
        for name in (*artifact.manifest.files, MANIFEST):
            with (artifact.folder / name).open("rb") as file:
                files[name] = [ray.put(piece) for piece in iter(partial(file.read, _PIECE_BYTES), b"")]
        return cls(artifact.manifest.model_dump_json(), files)

    def unpack(self) -> Path:
        # Nodes may share a home folder, and yet have different CPUs.
        folder = cache_folder() / "builds" / content_key([self.key, socket.gethostname()])[:32]
        with lock_for(folder):
            try:
                Artifact.open(folder)
            except ArtifactError:
                with staged(folder) as new:
                    for name, pieces in self.files.items():
                        with (new / name).open("wb") as file:
                            file.writelines(map(ray.get, pieces))
        return folder


class RemoteModel:
    """The arguments of `infopt.load`, to be used on another machine."""

    def __init__(self, path: Path, draft: Path | None, **options: Any) -> None:
        self._main, self._draft, self._options = _StoredArtifact.of(path), draft and _StoredArtifact.of(draft), options
        self._version = VERSION

    def load(self) -> Model:
        if self._version != VERSION:
            raise UsageError(f"A worker has infopt {VERSION}, and this machine has {self._version}. Install the same.")
        return load(self._main.unpack(), draft=self._draft.unpack() if self._draft else None, **self._options)
