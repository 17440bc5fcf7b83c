"""A head's config and tensors, from a folder or the Hub."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import huggingface_hub
import safetensors.torch
import torch
from torch import Tensor

from infopt.capture.sources.checkpoint import folder_or_hub_id
from infopt.errors import UsageError, first_line
from infopt.support.files import read_text

_WEIGHT_FILES = ("medusa_lm_head.safetensors", "medusa_lm_head.pt", "model.safetensors", "pytorch_model.bin")
_MAX_CONFIG_BYTES = 2**20


@dataclass(frozen=True)
class HeadFiles:
    name: str
    config: dict[str, Any]
    tensors: dict[str, Tensor]

    @classmethod
    def find(cls, source: str) -> Self:
        name = folder_or_hub_id(source)
        folder = Path(name) if Path(name).exists() else _download(name)
        weights = next((folder / each for each in _WEIGHT_FILES if (folder / each).is_file()), None)
        if weights is None or not (folder / "config.json").is_file():
            raise UsageError(
                f"{source} is not a draft head: it needs config.json, and one of {', '.join(_WEIGHT_FILES)}."
            )
        text = read_text(folder / "config.json", "draft head's config", _MAX_CONFIG_BYTES)
        try:
            return cls(source, dict(json.loads(text)), _read_tensors(weights))
        except Exception as error:  # Each format has errors of its own.
            raise UsageError(f"Cannot read the draft head {source}: {first_line(error)}") from error

    def tensor(self, name: str) -> Tensor:
        if name not in self.tensors:
            raise UsageError(f"The draft head {self.name} lacks the tensor {name}.")
        return self.tensors[name]

    def require_match(self, what: str, its: int, ours: int) -> None:
        if its != ours:
            raise UsageError(
                f"The draft head {self.name} is for another model: its {what} is {its:,}, and this model's is {ours:,}."
            )


def _download(name: str) -> Path:
    try:
        folder = Path(huggingface_hub.hf_hub_download(name, "config.json")).parent
        for each in _WEIGHT_FILES:  # The first is enough.
            huggingface_hub.snapshot_download(name, revision=folder.name, allow_patterns=each)
            if (folder / each).is_file():
                break
    except Exception as error:  # The Hub client has errors for names, HTTP and its cache.
        raise UsageError(
            f"The draft head '{name}' is not a folder, and could not be fetched from the Hub. "
            "Check the name, your login and the network."
        ) from error
    return folder


def _read_tensors(path: Path) -> dict[str, Tensor]:
    if path.suffix == ".safetensors":
        return safetensors.torch.load_file(path)
    return dict(torch.load(path, map_location="cpu", weights_only=True))  # That runs none of the file's code.
