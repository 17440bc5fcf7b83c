"""Finds a source model in a folder or on the Hub, and reads its config. No weights are fetched here."""

import difflib
import os
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import Any, Self

import huggingface_hub
from huggingface_hub.errors import CacheNotFound, GatedRepoError, HTTPError
from huggingface_hub.utils import disable_progress_bars
from transformers import AutoConfig

from infopt.capture.traits import encoder_decoder_class
from infopt.errors import UsageError, first_line
from infopt.support.resources import Download

_WEIGHT_FILES = ("model*.safetensors", "pytorch_model*.bin")
"""transformers loads the first kind that it finds."""


@dataclass(frozen=True)
class Checkpoint:
    name: str
    """A Hub id, or a folder's absolute path."""
    commit: str | None
    """Of a Hub id. Every file is read at this commit, even if the branch moves meanwhile."""
    config: Any
    trust_remote_code: bool
    wrapper: Any = None
    """The config of a multimodal wrapper, if `config` is that of the text model inside it."""
    encoder: Any = None
    """Its `EncoderSetup`, if it is an encoder."""

    @classmethod
    def find(cls, source: str | PurePath, revision: str | None = None, trust_remote_code: bool = False) -> Self:
        name, commit = folder_or_hub_id(source), None
        if not Path(name).exists():
            commit = _resolve(name, revision)
        elif revision is not None:
            raise UsageError(f"A revision is a branch, tag or commit on the Hub, and {name} is a folder.")
        elif not (Path(name) / "config.json").is_file():
            raise UsageError(f"{name} is not a model's folder: it has no config.json.")
        try:
            config = AutoConfig.from_pretrained(name, revision=commit, trust_remote_code=trust_remote_code)
        except Exception as error:  # The config classes raise many kinds.
            if "trust_remote_code" in str(error):
                raise UsageError(f"{name} comes with code of its own. To run it, pass --trust-remote-code.") from error
            raise UsageError(f"Cannot read the config of {name}: {first_line(error)}") from error
        return cls(name, commit, config, trust_remote_code)

    @property
    def has_encoder(self) -> bool:
        """Whether it is one, or an encoder-decoder."""
        return bool(self.encoder or encoder_decoder_class(self.config))

    @property
    def is_quantized(self) -> bool:
        return False

    @property
    def has_local_weights(self) -> bool:
        return self.commit is None and any(any(Path(self.name).glob(pattern)) for pattern in _WEIGHT_FILES)

    def download(self) -> Download | None:
        """The weights that are not in the Hub's cache yet, if the Hub says."""
        for pattern in _WEIGHT_FILES if self.commit else ():
            try:
                with disable_progress_bars():
                    files = huggingface_hub.snapshot_download(
                        self.name, revision=self.commit, allow_patterns=pattern, ignore_patterns="*/*", dry_run=True
                    )
            except (OSError, ValueError, HTTPError):  # Offline, say. Loading then uses the cache, or reports the fault.
                return None
            if files:
                size = sum(file.file_size or 0 for file in files if file.will_download)
                return Download(Path(huggingface_hub.constants.HF_HUB_CACHE), size)
        return None


def folder_or_hub_id(source: str | PurePath) -> str:
    """The absolute path of what exists here. Anything else keeps its forward slashes, on Windows too."""
    name = os.path.expanduser(source if isinstance(source, str) else source.as_posix())  # noqa: PTH111
    return str(Path(name).resolve()) if name and Path(name).exists() else name


def require_whole(name: str, missing: Collection[str]) -> None:
    if missing:
        raise UsageError(f"The checkpoint {name} lacks {len(missing)} weights of its model, such as {min(missing)}.")


def _resolve(name: str, revision: str | None) -> str:
    """The commit of a Hub id. The Hub's cache keeps each file in a folder named after its commit."""
    try:
        return Path(huggingface_hub.hf_hub_download(name, "config.json", revision=revision)).parent.name
    except GatedRepoError as error:
        raise UsageError(f"{name} is gated. Accept its terms on the Hub, then run `hf auth login`.") from error
    except Exception as error:  # The Hub client has errors for names, HTTP and its cache.
        if revision is not None:
            raise UsageError(
                f"Cannot fetch revision '{revision}' of '{name}' from the Hub. Check both, your login and the network."
            ) from error
        nearest = difflib.get_close_matches(name, _models_at_hand(name), n=1)
        hint = f"Did you mean '{nearest[0]}'?" if nearest else "Check the name, your login and the network."
        raise UsageError(f"'{name}' is not a folder, and could not be fetched from the Hub. {hint}") from error


def _models_at_hand(name: str) -> list[str]:
    folders = [str(config.parent) for config in Path(name).parent.glob("*/config.json")]
    try:
        return folders + [repo.repo_id for repo in huggingface_hub.scan_cache_dir().repos if repo.repo_id != name]
    except CacheNotFound:
        return folders
