"""Moves finished weights out of memory, so that a compilation holds only those that it is working on.

A spilled tensor is a map of a file in the user's cache folder. The file has no name, so it goes when the tensor does,
or when the process is killed.
"""

import errno
import logging
import sys
import tempfile
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import TypeVar

import torch
from torch import Tensor

from infopt.errors import ResourceError
from infopt.ir.weights.layouts import InputMajor
from infopt.ir.weights.weight import FloatWeight, QuantizedWeight, raw_bytes
from infopt.support.cache import cache_folder

_warn_once = cache(logging.getLogger("infopt").warning)

_LEAST_BYTES = 2**18
"""A smaller tensor stays in memory."""

_Weight = TypeVar("_Weight", FloatWeight, QuantizedWeight)


def spilled(weight: _Weight) -> _Weight:
    """The same weight, on disk. One that shares a sheet with others is left as it is."""
    if isinstance(weight.layout, InputMajor):
        return weight
    if isinstance(weight, FloatWeight):
        return FloatWeight(spilled_tensor(weight.tensor))
    return replace(weight, codes=spilled_tensor(weight.codes), scales=spilled_tensor(weight.scales))


def spilled_tensor(tensor: Tensor) -> Tensor:
    if tensor.nbytes < _LEAST_BYTES or sys.platform == "win32":  # Windows cannot delete a file that is mapped.
        return tensor
    folder = cache_folder()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(prefix=".spilled-", dir=folder) as file:
            Path(file.name).write_bytes(raw_bytes(tensor))
            return torch.from_file(file.name, shared=False, size=tensor.numel(), dtype=tensor.dtype).view(tensor.shape)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            _warn_once(f"Cannot write to {folder}: {error.strerror}. So the weights are kept in memory.")
            return tensor
        raise ResourceError(
            f"Cannot write weights to {folder}: {error.strerror}. Free some space, or set INFOPT_CACHE to a folder on "
            "another disk. What has been cached is kept, and the same command goes on from there."
        ) from error


def spilled_half(tensor: Tensor) -> Tensor:
    """For a matrix that was computed in float32 from fewer bits. It is float16, if that has the range."""
    half = tensor.half()
    return spilled_tensor(half if half.isfinite().all() else tensor)
