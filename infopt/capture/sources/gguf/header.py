"""Reads a GGUF file's metadata and maps its tensors. Every count and size is checked against the file before its use.

The `gguf` package's reader makes arrays for each token of a vocabulary, which is slow, and it trusts the counts.
"""

import math
import re
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, GGUFValueType
from numpy.typing import NDArray

from infopt.errors import UnsupportedModelError, UsageError

MAX_HEADER_BYTES = 2**28
"""The largest vocabularies take about 15 MiB."""
_NUMBERS = {"INT8": "b", "INT16": "h", "INT32": "i", "INT64": "q", "FLOAT32": "f", "FLOAT64": "d", "BOOL": "?"}
_NUMBERS |= {f"U{name}": code.upper() for name, code in _NUMBERS.items() if name.startswith("INT")}
_CODES = {GGUFValueType[name].value: code for name, code in _NUMBERS.items()}
_PART = re.compile(r"(.*)-\d{5}-of-(\d{5})\.gguf")
_MOST_AXES = 4


@dataclass(frozen=True)
class StoredTensor:
    kind: GGMLQuantizationType
    shape: tuple[int, ...]
    """In torch's order."""
    rows: NDArray[np.uint8]
    """The bytes of each row along the last axis."""


@dataclass(frozen=True)
class Header:
    metadata: dict[str, Any]
    tensors: dict[str, StoredTensor]

    @classmethod
    def read(cls, path: Path) -> Self:
        """Of a split file, any part stands for all."""
        paths = parts_of(path)
        if absent := [each for each in paths if not each.is_file()]:
            raise UsageError(f"{path} is one of {len(paths)} parts, and {absent[0].name} is not beside it.")
        parts = [_Reader(each).header() for each in paths]
        if (count := parts[0].metadata.get("split.count", 1)) > len(paths):
            raise UsageError(f"{path} is one of {count} parts. Their names must end like -00001-of-{count:05}.gguf.")
        return cls(parts[0].metadata, {name: each for part in parts for name, each in part.tensors.items()})


def parts_of(path: Path) -> list[Path]:
    if not (split := _PART.fullmatch(path.name)):
        return [path]
    return [
        path.with_name(f"{split[1]}-{number:05}-of-{split[2]}.gguf") for number in range(1, max(int(split[2]), 1) + 1)
    ]


class _Reader:
    def __init__(self, path: Path) -> None:
        self._path, self._at = path, 0
        try:
            with path.open("rb") as file:
                if file.read(4) != b"GGUF":
                    raise UsageError(f"{path} is not a GGUF file. If it is very small, it may be a Git LFS pointer.")
            self._data = np.asarray(np.memmap(path, np.uint8, "c"))
        except OSError as error:
            raise UsageError(f"Cannot read {path}: {error.strerror}.") from error
        self._header = self._data.data[:MAX_HEADER_BYTES]

    def header(self) -> Header:
        _, version = self._numbers("I", 2)
        if version not in (2, 3):
            raise UnsupportedModelError(f"{self._path} is not a little-endian GGUF file of version 2 or 3.")
        tensors, fields = self._count(24), self._count(12)
        metadata = {self._text(): self._value(self._number("I")) for _ in range(fields)}
        entries = {self._text(): (self._shape(), self._number("I"), self._number("Q")) for _ in range(tensors)}
        if not isinstance(alignment := metadata.get("general.alignment", 32), int) or alignment < 1:
            raise self._damaged("its alignment is not a positive number")
        self._at += -self._at % alignment
        return Header(metadata, {name: self._tensor(name, *entry) for name, entry in entries.items()})

    def _tensor(self, name: str, shape: tuple[int, ...], number: int, offset: int) -> StoredTensor:
        if number not in GGML_QUANT_SIZES:
            raise UnsupportedModelError(
                f"The tensor {name!r} of {self._path} has the unknown type {number}. Use another quantization."
            )
        kind = GGMLQuantizationType(number)
        (block, block_bytes), start = GGML_QUANT_SIZES[kind], self._at + offset
        if shape[-1] % block or 0 in shape:
            raise self._damaged(f"the rows of {name!r} are not whole blocks")
        row_bytes = shape[-1] // block * block_bytes
        if (stop := start + math.prod(shape[:-1]) * row_bytes) > len(self._data):
            raise self._damaged(f"it has {len(self._data):,} bytes, and {name!r} ends at byte {stop:,}")
        return StoredTensor(kind, shape, self._data[start:stop].reshape(-1, row_bytes))

    def _shape(self) -> tuple[int, ...]:
        if not 0 < (axes := self._number("I")) <= _MOST_AXES:
            raise self._damaged(f"a tensor has {axes} axes")
        return self._numbers("Q", axes)[::-1]

    def _value(self, kind: int) -> Any:
        if kind != GGUFValueType.ARRAY:
            return self._items(kind, 1)[0]
        return self._items(self._number("I"), self._count(1))

    def _items(self, kind: int, count: int) -> list[Any]:
        if kind == GGUFValueType.STRING:
            return [self._text() for _ in range(count)]
        if kind not in _CODES:
            raise self._damaged(f"its metadata has a value of the unknown type {kind}")
        return list(self._numbers(_CODES[kind], count))

    def _text(self) -> str:
        return str(self._take(self._number("Q")), "utf-8", "replace")

    def _count(self, least_bytes: int) -> int:
        """Of items that take at least so many bytes each."""
        self._require((count := self._number("Q")) * least_bytes)
        return count

    def _number(self, code: str) -> int:
        return self._numbers(code, 1)[0]

    def _numbers(self, code: str, count: int) -> tuple[Any, ...]:
        return struct.unpack(f"<{count}{code}", self._take(count * struct.calcsize(f"<{code}")))

    def _take(self, size: int) -> memoryview:
        self._require(size)
        self._at += size
        return self._header[self._at - size : self._at]

    def _require(self, size: int) -> None:
        if self._at + size > len(self._header):
            raise self._damaged(f"its header runs past byte {len(self._header):,}")

    def _damaged(self, fault: str) -> UsageError:
        return UsageError(f"{self._path} is truncated or damaged: {fault}. Download it again.")
