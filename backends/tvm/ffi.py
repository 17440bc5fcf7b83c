"""Calls TVM's runtime through its stable C interface, `tvm/ffi/c_api.h`.

TVM's own Python packages import torch wherever it is installed, which takes seconds, and load a compiler of 250 MiB.
"""

import ctypes
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from ctypes import POINTER, byref, c_char_p, c_int32, c_int64, c_size_t, c_void_p
from dataclasses import dataclass
from enum import IntEnum
from functools import cache
from typing import Any, Self

import numpy as np
from numpy.typing import DTypeLike, NDArray

from infopt.errors import InfoptError

from . import libraries

_HEADER_BYTES = 24
"""Of every object. Its own fields come next."""
_ALIGNMENT = 64
"""The kernels take it for granted."""
_DLPACK_KINDS = "iuf"
"""NumPy's kinds, in the order of DLPack's codes for them."""
_USED_CAPSULE = b"used_dltensor"


class TvmError(InfoptError):
    """TVM's runtime failed."""


class _Type(IntEnum):
    NONE, INT, BOOL, POINTER, DATA_TYPE, DEVICE, STRING = 0, 1, 2, 4, 5, 6, 8
    FIRST_OBJECT, FUNCTION, TENSOR = 64, 68, 70


class _Any(ctypes.Structure):
    _fields_ = (("type", c_int32), ("padding", c_int32), ("value", c_int64))


class _Bytes(ctypes.Structure):
    _fields_ = (("data", c_char_p), ("size", c_size_t))


class _DlTensor(ctypes.Structure):
    _fields_ = (
        *(("data", c_void_p), ("device", c_int64), ("ndim", c_int32)),
        *(("code", ctypes.c_uint8), ("bits", ctypes.c_uint8), ("lanes", ctypes.c_uint16), ("shape", POINTER(c_int64))),
    )


_Callback = ctypes.CFUNCTYPE(c_int32, c_void_p, POINTER(_Any), c_int32, POINTER(_Any))
_capsule_pointer = ctypes.PYFUNCTYPE(c_void_p, ctypes.py_object, c_char_p)(("PyCapsule_GetPointer", ctypes.pythonapi))
_rename_capsule = ctypes.PYFUNCTYPE(c_int32, ctypes.py_object, c_char_p)(("PyCapsule_SetName", ctypes.pythonapi))


@cache
def _api() -> ctypes.CDLL:
    api = libraries.load("tvm_ffi")
    libraries.load("tvm_runtime")
    return api


@dataclass(frozen=True)
class Device:
    type: int
    """As DLPack numbers them."""
    index: int = 0


CPU, CUDA = Device(1), Device(2)


class Object:
    """Owns one reference to an object of TVM's."""

    def __init__(self, handle: int) -> None:
        self._handle, self._release = c_void_p(handle), _api().TVMFFIObjectDecRef
        self._type = c_int32.from_address(handle + 8).value

    def __del__(self) -> None:
        self._release(self._handle)


class Function(Object):
    def __call__(self, *arguments: Any) -> Any:
        """Other Python threads run meanwhile."""
        alive = [x.encode(errors="surrogateescape") if isinstance(x, str) else x for x in arguments]
        packed, result = (_Any * len(alive))(*(_Any(*_pack(x)) for x in alive)), _Any()
        _check(_api().TVMFFIFunctionCall(self._handle, packed, len(alive), byref(result)))
        if result.type >= _Type.FIRST_OBJECT:
            return _CLASSES.get(result.type, Object)(result.value)
        return None if result.type == _Type.NONE else result.value


class Tensor(Object):
    @classmethod
    def over(cls, array: NDArray[Any]) -> Self:
        """It shares the array's memory, and keeps it alive."""
        capsule, handle = array.__dlpack__(), c_void_p()
        managed = c_void_p(_capsule_pointer(capsule, b"dltensor"))
        _check(_api().TVMFFITensorFromDLPack(managed, _ALIGNMENT, True, byref(handle)))
        _rename_capsule(capsule, _USED_CAPSULE)
        return cls(handle.value or 0)

    @staticmethod
    def empty(shape: Iterable[int], dtype: DTypeLike, device: Device) -> "Tensor":
        return function("runtime.TVMTensorAllocWithScope")(function("ffi.Shape")(*shape), np.dtype(dtype), device, None)

    def copy_from(self, array: NDArray[Any]) -> Self:
        array = np.ascontiguousarray(array)
        function("runtime.TVMTensorCopyFromBytes")(self, c_void_p(array.ctypes.data), array.nbytes)
        return self

    def numpy(self) -> NDArray[Any]:
        """A copy in main memory."""
        fields = _DlTensor.from_address((self._handle.value or 0) + _HEADER_BYTES)
        array = np.empty(fields.shape[: fields.ndim], f"{_DLPACK_KINDS[fields.code]}{fields.bits // 8}")
        function("runtime.TVMTensorCopyToBytes")(self, c_void_p(array.ctypes.data), array.nbytes)
        return array


_CLASSES: dict[int, type[Object]] = {_Type.FUNCTION: Function, _Type.TENSOR: Tensor}


@cache
def function(name: str) -> Function:
    """One of TVM's global functions."""
    if (found := _registered(name)) is None:
        raise TvmError(f"TVM's runtime has no function '{name}'.")
    return found


def module_function(module: Object, name: str) -> Function:
    """A function of the module, or of one that it imports."""
    if (found := function("ffi.ModuleGetFunction")(module, name, True)) is None:
        raise TvmError(f"The build has no function '{name}'.")
    return found


def array(items: Iterable[Object]) -> Object:
    return function("ffi.Array")(*items)


def items(sequence: Object) -> list[Any]:
    return [function("ffi.ArrayGetItem")(sequence, index) for index in range(function("ffi.ArraySize")(sequence))]


def virtual_machine(executable: Object, device: Device) -> Object:
    """A module with the executable's Relax functions. Shapes are always computed on the CPU."""
    machine, pooled_allocator = module_function(executable, "vm_load_executable")(), 2
    devices = [number for each in dict.fromkeys([device, CPU]) for number in (each.type, each.index, pooled_allocator)]
    module_function(machine, "vm_initialization")(*devices)
    return machine


@contextmanager
def answering(name: str, answer: bytes) -> Iterator[None]:
    """Within it, the global function `name` returns these bytes, whatever it is asked."""
    api, handle, before = _api(), c_void_p(), _registered(name)
    callback: Callable[..., int] = _Callback(
        lambda _self, _arguments, _count, result: api.TVMFFIBytesFromByteArray(_bytes(answer), result)
    )
    _check(api.TVMFFIFunctionCreate(None, callback, None, byref(handle)))
    own = Function(handle.value or 0)
    _check(api.TVMFFIFunctionSetGlobal(_bytes(name.encode()), own._handle, True))
    try:
        yield
    finally:
        if before:
            _check(api.TVMFFIFunctionSetGlobal(_bytes(name.encode()), before._handle, True))
        else:
            function("ffi.FunctionRemoveGlobal")(name)


def _registered(name: str) -> Function | None:
    handle = c_void_p()
    _check(_api().TVMFFIFunctionGetGlobal(_bytes(name.encode()), byref(handle)))
    return Function(handle.value) if handle.value else None


def _bytes(data: bytes) -> Any:
    return byref(_Bytes(data, len(data)))


def _pack(value: Any) -> tuple[int, int, int]:
    """The fields of an `_Any`, which borrows from `value`."""
    match value:
        case int():
            return _Type.BOOL if isinstance(value, bool) else _Type.INT, 0, value
        case Object():
            return value._type, 0, value._handle.value or 0
        case None:
            return _Type.NONE, 0, 0
        case bytes():
            return _Type.STRING, 0, c_void_p.from_buffer(c_char_p(value)).value or 0
        case c_void_p():
            return _Type.POINTER, 0, value.value or 0
        case Device():
            return _Type.DEVICE, 0, value.type | value.index << 32
        case np.dtype():
            return _Type.DATA_TYPE, 0, _DLPACK_KINDS.index(value.kind) | 8 * value.itemsize << 8 | 1 << 16
    raise TypeError(f"TVM takes no {type(value).__name__}")


def _check(status: int) -> None:
    if status:
        _api().TVMFFIErrorMoveFromRaised(byref(handle := c_void_p()))
        error = Object(handle.value or 0)
        kind, message = (_Bytes * 2).from_address((error._handle.value or 0) + _HEADER_BYTES)
        raise TvmError(f"TVM's runtime failed with {kind.data.decode()}: {message.data.decode(errors='replace')}")
