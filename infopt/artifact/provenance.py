"""The provenance of a program's linears as a safetensors file, which only adapters need."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import Tensor

from infopt.ir.provenance import Provenance

_FIELDS = "fields"
"""The key of the metadata, which has whatever is not a tensor."""


def write_provenance(provenance: Mapping[str, Provenance], path: Path) -> None:
    plain: dict[str, dict[str, Any]] = {name: {} for name in provenance}
    tensors = {}
    for name, each in provenance.items():
        for field, value in vars(each).items():
            if isinstance(value, Tensor):
                tensors[f"{name}/{field}"] = value.clone()  # The format refuses tensors that share memory.
            else:
                plain[name][field] = value
    path.write_bytes(safetensors.torch.save(tensors, {_FIELDS: json.dumps(plain)}))


def read_provenance(path: Path) -> dict[str, Provenance]:
    with safetensors.safe_open(path, "pt") as file:
        fields = json.loads(file.metadata()[_FIELDS])
        for key in file.offset_keys():
            name, _, field = key.rpartition("/")
            fields[name][field] = file.get_tensor(key).clone()
    return {name: Provenance(**own) for name, own in fields.items()}
