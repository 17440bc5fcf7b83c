"""Turns the MODEL of `run`, `chat`, `serve` and `batch` into an artifact, which is compiled once and kept.

Finding a model that has been compiled needs neither the network nor the compiler's imports.
"""

import difflib
import re
import shutil
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path

from infopt.artifact.hub import fetch
from infopt.artifact.manifest import MANIFEST, Manifest
from infopt.artifact.staging import lock_for, staged
from infopt.errors import ArtifactError, UsageError
from infopt.support.cache import cache_folder
from infopt.support.files import is_gguf, user_path
from infopt.support.hashing import content_key
from infopt.support.progress import Progress
from infopt.support.version import VERSION

_HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
_CONFIG, _ADAPTER_CONFIG = "config.json", "adapter_config.json"
_ARTIFACT, _STAMP = "artifact", "stamp"
"""An entry holds the artifact, and a hash of what would make it stale."""


@dataclass(frozen=True)
class ModelSpec:
    """A model as the user named it, with the options of `compile` that these commands offer."""

    model: str
    passes: str | None = None
    revision: str | None = None
    trust_remote_code: bool = False
    backend: str = "auto"
    device: str = "cpu"
    threads: int | None = None

    @property
    def name(self) -> str:
        """The Hub id, or the name of the folder or file."""
        return self._absolute.name.removesuffix(".gguf") if self._path.exists() else self.model

    def artifact(self, progress: Progress) -> Path:
        """The folder to load. It is compiled now unless the cache has it."""
        if (self._path / MANIFEST).is_file() and self.passes is None:
            if self.revision:
                raise UsageError(f"--revision is for a Hub id, and {self.model} is an artifact.")
            return self._path
        is_local = self._path.exists()
        source = str(self._absolute) if is_local else self.model
        key = content_key([ascii((source, self.passes, self.revision, self.backend, self.device))])
        entry = cache_folder() / "models" / key[:32]
        stamp = content_key([VERSION, _listing(self._path)])
        if not _is_current(entry, stamp):
            if fetched := fetch(self.model, self.revision):
                return replace(self, model=str(fetched), revision=None).artifact(progress)
            self._require_source(is_local)
            self._compile_once(source, entry, stamp, progress)
        return entry / _ARTIFACT

    @property
    def _path(self) -> Path:
        return user_path(self.model)

    @property
    def _absolute(self) -> Path:
        """A link to a file is kept, since in the Hub's cache only that has the file's name."""
        return self._path.absolute() if self._path.is_file() else self._path.resolve()

    def _require_source(self, is_local: bool) -> None:
        """Refuses a mistyped name before the compiler's imports, which take many seconds."""
        has_marker = any((self._path / name).is_file() for name in (_CONFIG, _ADAPTER_CONFIG, MANIFEST))
        if is_local and not has_marker and not is_gguf(self.model):
            raise ArtifactError(
                f"{self.model} is not an artifact or a model's folder: it has neither {MANIFEST} nor {_CONFIG}."
            )
        if not is_local and is_gguf(self.model):
            raise ArtifactError(f"There is no file {self.model}.")
        nearest = None if is_local else _nearest_folder(self._path)
        hint = f" Did you mean '{nearest}'?" if nearest else ""
        missing = f"{self.model} is not an artifact: there is no such folder"
        if not is_local and (not _HUB_ID.fullmatch(self.model) or (nearest and "/" not in self.model)):
            raise ArtifactError(f"{missing}.{hint}")
        if absent := [name for name in ("torch", "transformers", "huggingface_hub") if find_spec(name) is None]:
            cause = f"{self.model} has yet to be compiled" if is_local else f"{missing}.{hint} A Hub id is compiled"
            raise UsageError(
                f"{cause}, which needs {absent[0]}, and that is not installed. "
                "Run `infopt compile` with a full install, and give the artifact's folder here."
            )
        if not is_local and (fault := _hub_fault(self.model, self.revision)):
            raise ArtifactError(f"{missing}, and {fault}.{hint}")

    def _compile_once(self, source: str, entry: Path, stamp: str, progress: Progress) -> None:
        from filelock import Timeout

        lock = lock_for(entry)
        try:
            held = lock.acquire(timeout=0)
        except Timeout:
            with progress.working("Waiting for another process to compile this model"):
                held = lock.acquire()
        with held:
            if _is_current(entry, stamp):
                return
            for leftover in entry.parent.glob(f".{entry.name}.partial-*"):  # Of a process that was killed outright.
                shutil.rmtree(leftover, ignore_errors=True)
            progress.say(f"Compiling {self.model}. The result is cached, so the next start will be quick.")
            with progress.working("Loading the compiler"):
                from infopt.compile.compiler import Compilation

            compilation = Compilation(
                source=source, passes=self.passes, revision=self.revision, trust_remote_code=self.trust_remote_code,
                backend=self.backend, device=self.device, threads=self.threads, progress=progress,
            )  # fmt: skip
            with staged(entry) as folder:
                compilation.compile(folder / _ARTIFACT, force=False)
                (folder / _STAMP).write_text(stamp, encoding="ascii")


def _listing(model: Path) -> str:
    """Changes with any file of a model. Subfolders, such as a trainer's checkpoints, are no part of it."""
    if not model.exists():
        return ""
    stats = ((path.name, path.stat()) for path in (model, *sorted(model.glob("[!.]*"))) if path.is_file())
    return ascii([(name, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for name, stat in stats])


def _is_current(entry: Path, stamp: str) -> bool:
    """An entry that has lost a file, as to a disk cleaner, counts as absent."""
    folder = entry / _ARTIFACT
    try:
        files = Manifest.read(folder).files
        is_whole = all((folder / name).stat().st_size == checksum.size for name, checksum in files.items())
        return is_whole and (entry / _STAMP).read_bytes() == stamp.encode()
    except (ArtifactError, OSError):
        return False


def _nearest_folder(path: Path) -> Path | None:
    names = [found.parent.name for marker in (MANIFEST, _CONFIG) for found in path.parent.glob(f"*/{marker}")]
    return next((path.parent / name for name in difflib.get_close_matches(path.name, names, 1, 0.75)), None)


def _hub_fault(model: str, revision: str | None) -> str | None:
    """Why the model cannot be had from the Hub or its local cache. Rarer faults are left to the compiler to explain."""
    from huggingface_hub import errors, hf_hub_download

    try:
        hf_hub_download(model, _CONFIG, revision=revision)
    except errors.GatedRepoError:
        pass
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        return "the Hub has no such model, or it is private and needs `hf auth login`"
    except errors.LocalEntryNotFoundError:
        return "it could not be fetched from the Hub"
    except errors.HfHubHTTPError:
        pass
    return None
