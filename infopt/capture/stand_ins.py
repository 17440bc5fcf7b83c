"""Swaps functions that transformers has no registry for, in our copy of a model alone.

Each module that calls one is given the same code over other globals, so the rest of the process sees no change.
"""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from types import FunctionType, MethodType
from typing import Any

from torch import nn


def names_called(module: nn.Module) -> set[str]:
    """The globals and attributes that its `forward` uses."""
    forward = inspect.unwrap(type(module).forward)
    return set(forward.__code__.co_names) if isinstance(forward, FunctionType) else set()


def calling(module: nn.Module, stand_ins: Mapping[str, Callable[..., Any]]) -> Callable[..., Any]:
    """Its `forward`, without decorators, and with these in place of the globals of the same names."""
    old = inspect.unwrap(type(module).forward)
    new = FunctionType(old.__code__, old.__globals__ | stand_ins, old.__name__, old.__defaults__, old.__closure__)
    new.__kwdefaults__ = old.__kwdefaults__
    return MethodType(new, module)


@contextmanager
def forwarding(forwards: Mapping[Any, Callable[..., Any]]) -> Iterator[None]:
    """Within it, each of these modules has another `forward`."""
    before = {module: module.forward for module in forwards}
    try:
        for module, forward in forwards.items():
            module.forward = forward
        yield
    finally:
        for module, forward in before.items():
            module.forward = forward
