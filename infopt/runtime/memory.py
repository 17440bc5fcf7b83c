"""Large arrays that cost memory only where they are written."""

import math
import mmap
import sys
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray


def lazy_zeros(shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
    """Page-aligned zeros straight from the operating system, which gets them back when the array is dropped."""
    count = math.prod(shape)
    size = max(count * np.dtype(dtype).itemsize, 1)
    pages = mmap.mmap(-1, size) if sys.platform == "win32" else mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    return np.frombuffer(pages, dtype, count).reshape(shape)


def lengthened(array: NDArray[Any], length: int, room: int) -> NDArray[Any]:
    """An array of `lazy_zeros` with more rows. If it has to be copied, the copy can grow in place to `room` rows."""
    whole: Any = array.base
    shape = (length, *array.shape[1:])
    if whole.size >= math.prod(shape):
        return whole[: math.prod(shape)].reshape(shape)
    longer = lazy_zeros((max(length, room), *shape[1:]), array.dtype)[:length]
    longer[: len(array)] = array
    return longer


def discard(part: NDArray[Any]) -> None:
    """Give back the whole pages of a contiguous part of `lazy_zeros`, whose contents are no longer needed."""
    if sys.platform != "win32":
        whole: Any = part.base
        start = part.ctypes.data - whole.ctypes.data
        first, last = -(-start // mmap.PAGESIZE), (start + part.nbytes) // mmap.PAGESIZE
        if first < last:
            whole.base.obj.madvise(mmap.MADV_DONTNEED, first * mmap.PAGESIZE, (last - first) * mmap.PAGESIZE)
