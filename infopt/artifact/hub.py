"""Fetches an artifact from the Hugging Face Hub, into the Hub's own cache. Its builds are left behind."""

import re
from importlib.util import find_spec
from pathlib import Path

from infopt.artifact.manifest import MANIFEST, Manifest
from infopt.errors import ArtifactError, first_line
from infopt.support.files import PathLike, user_path

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)


def artifact_folder(path: PathLike) -> Path:
    """What exists here comes before a Hub id."""
    return (fetch(path) if isinstance(path, str) else None) or user_path(path)


def fetch(name: str, revision: str | None = None) -> Path | None:
    """None unless `name` is the Hub id of an artifact."""
    if not _HUB_ID.fullmatch(name) or Path(name).exists() or find_spec("huggingface_hub") is None:
        return None
    from huggingface_hub import hf_hub_download

    try:
        folder = Path(hf_hub_download(name, MANIFEST, revision=revision)).parent
    except Exception:  # The Hub client has errors for names, HTTP and its cache. The caller has more to try or say.
        return None
    for file in Manifest.read(folder).files:
        try:
            hf_hub_download(name, file, revision=folder.name)
        except Exception as error:
            raise ArtifactError(f"Cannot fetch {file} of the artifact {name}: {first_line(error)}") from error
    return folder


def is_fetched(folder: Path) -> bool:
    """Whether it lies in a cache of the Hub, however it got there."""
    return folder.parent.name == "snapshots" and folder.parent.parent.name.startswith("models--")
