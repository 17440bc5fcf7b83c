"""Calls TVM's runtime through its stable C interface, `tvm/ffi/c_api.h`.

TVM's own Python packages import torch wherever it is installed, which takes seconds, and load a compiler of 250 MiB.
"""

import ctypes
from collections.abc import Iterable
from ctypes import byref, c_char_p, c_int32, c_int64, c_size_t, c_void_p
from enum import IntEnum
from functools import cache
from typing import Any, Self

from numpy.typing import NDArray

from infopt.errors import InfoptError

from . import libraries

_HEADER_BYTES = 24
"""Of every object. Its own fields come next."""
_ALIGNMENT = 64
"""The kernels take it for granted."""
_CPU, _POOLED_ALLOCATOR = 1, 2
_USED_CAPSULE = b"used_dltensor"


class TvmError(InfoptError):
    """TVM's runtime failed."""


class _Type(IntEnum):
    NONE, INT, BOOL, POINTER, STRING = 0, 1, 2, 4, 8
    FIRST_OBJECT, FUNCTION, TENSOR = 64, 68, 70


class _Any(ctypes.Structure):
    _fields_ = (("type", c_int32), ("padding", c_int32), ("value", c_int64))


class _Bytes(ctypes.Structure):
    _fields_ = (("data", c_char_p), ("size", c_size_t))


_capsule_pointer = ctypes.PYFUNCTYPE(c_void_p, ctypes.py_object, c_char_p)(("PyCapsule_GetPointer", ctypes.pythonapi))
_rename_capsule = ctypes.PYFUNCTYPE(c_int32, ctypes.py_object, c_char_p)(("PyCapsule_SetName", ctypes.pythonapi))


@cache
def _api() -> ctypes.CDLL:
    api = libraries.load("tvm_ffi")
    libraries.load("tvm_runtime")
    return api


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


def virtual_machine(executable: Object) -> Object:
    """A module with the executable's Relax functions."""
    machine = module_function(executable, "vm_load_executable")()
    module_function(machine, "vm_initialization")(_CPU, 0, _POOLED_ALLOCATOR)
    return machine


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
    raise TypeError(f"TVM takes no {type(value).__name__}")


def _check(status: int) -> None:
    if status:
        _api().TVMFFIErrorMoveFromRaised(byref(handle := c_void_p()))
        error = Object(handle.value or 0)
        kind, message = (_Bytes * 2).from_address((error._handle.value or 0) + _HEADER_BYTES)
        raise TvmError(f"TVM's runtime failed with {kind.data.decode()}: {message.data.decode(errors='replace')}")
