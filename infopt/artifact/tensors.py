"""A safetensors file in which every tensor is aligned, so that kernels can use it straight from the page cache.

The format allows no gaps and the library aligns to 8 bytes only, hence the padding tensors and this writer.
"""

import json
import math
import mmap
import sys
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from infopt.artifact.manifest import damaged
from infopt.errors import ArtifactError

if TYPE_CHECKING:
    from torch import Tensor

ALIGNMENT = 64
_WRITE_BYTES = 2**24
"""Linux caches a file in huge pages only where one write covers them."""
_PADDING = "__padding__."
_CODES = {"float32": "F32", "float16": "F16", "bfloat16": "BF16", "uint8": "U8", "uint32": "U32"}
_NUMPY_TYPES = {"F32": np.float32, "F16": np.float16, "BF16": np.uint16, "U8": np.uint8, "U32": np.uint32}


def write_tensors(path: Path, tensors: Mapping[str, "Tensor"]) -> None:
    import torch

    from infopt.ir.weights import raw_bytes

    padded = {}
    for name, tensor in tensors.items():
        padded[name] = tensor
        if spare := -tensor.nbytes % ALIGNMENT:
            padded[_PADDING + name] = torch.zeros(spare, dtype=torch.uint8)
    header, offset = {}, 0
    for name, tensor in padded.items():
        code = _CODES[str(tensor.dtype).removeprefix("torch.")]
        header[name] = {"dtype": code, "shape": list(tensor.shape), "data_offsets": [offset, offset + tensor.nbytes]}
        offset += tensor.nbytes
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-(8 + len(text)) % ALIGNMENT)
    with path.open("wb", buffering=_WRITE_BYTES) as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for tensor in padded.values():
            file.write(raw_bytes(tensor))


def map_tensors(path: Path) -> dict[str, NDArray[Any]]:
    """Arrays over the file, with bfloat16 as uint16. The map is copy-on-write, since TVM refuses read-only memory."""
    try:
        with path.open("rb") as file:
            data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
        if sys.platform == "linux":
            with suppress(OSError):  # Only a hint. Huge pages save a step about 5% in address translation.
                data.madvise(mmap.MADV_HUGEPAGE)
        return _arrays(data, path)
    except OSError as error:
        raise ArtifactError(f"Cannot map {path} into memory: {error.strerror}.") from error
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise damaged(path.parent, f"{path.name} is not a safetensors file") from error


def _arrays(data: mmap.mmap, path: Path) -> dict[str, NDArray[Any]]:
    start = 8 + int.from_bytes(data[:8], "little")
    arrays = {}
    for name, entry in json.loads(data[8:start]).items():
        if name == "__metadata__" or name.startswith(_PADDING):
            continue
        offset, shape = start + entry["data_offsets"][0], entry["shape"]
        if offset % ALIGNMENT:
            raise ArtifactError(f"{name} in {path} is not aligned to {ALIGNMENT} bytes. Compile the model again.")
        arrays[name] = np.frombuffer(data, _NUMPY_TYPES[entry["dtype"]], math.prod(shape), offset).reshape(shape)
    return arrays
