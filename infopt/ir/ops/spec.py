"""What is declared of an op beside its definition. The verifier, the analyses, storage and the backends ask this."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor, fx

from infopt.errors import InvalidProgramError
from infopt.ir.state import State
from infopt.ir.weights import FloatWeight, Weight

Op = Callable[..., Any]

INDEX = 0
"""The width given to values that have one integer or flag for each token."""


@dataclass(frozen=True)
class OpSpec:
    """`width`, `state` and `share_read` are called like the op, with each value's width in its place."""

    width: Callable[..., Any]
    """Gives the result's, or a tuple for several results. It raises if the operands and attributes do not fit."""
    state: Callable[..., State] | None = None
    """What it keeps from one step to the next."""
    is_by_column: bool = False
    """Whether each neuron and each head stays in its own columns, so that pruning can cut them."""
    share_read: Callable[..., dict[str, float]] | None = None
    """By attribute, how much of a weight one token reads, if not all. A step's cost is the bytes that it reads."""
    is_fused: bool = False
    """Made on the way to a backend, and never stored."""
    decomposition: Op | None = None
    """The op in simpler ones, called with a `Symbol` for each value. It may decline by returning None."""
    aten: str | None = None
    """The PyTorch op that capture turns into this one. Its scalar arguments become the attributes, in order."""
    reads_whole_texts: bool = False
    """Whether it needs all of a sequence in one step, which only an encoder has."""

    @property
    def mixes_tokens(self) -> bool:
        """In a decoder tokens meet only through state, or decoding step by step would give another result."""
        return self.state is not None or self.reads_whole_texts


SPECS: dict[Op, OpSpec] = {}


def spec_of(node: fx.Node) -> OpSpec:
    assert callable(node.target)
    return SPECS[node.target]


class Symbol:
    """Stands for a value. An op that is called on symbols is not computed: `emit` says what happens instead."""

    width: int
    max_context: int

    def emit(self, op: Op, operands: tuple[Any, ...], attributes: dict[str, Any]) -> Any:
        raise NotImplementedError

    def store(self, name: str, weight: Weight) -> Any:
        """An attribute for a weight that a decomposition needs."""
        raise NotImplementedError


def width_of(value: Tensor | Symbol) -> int:
    return value.width if isinstance(value, Symbol) else value.shape[1]


def op(width: Callable[..., Any], **traits: Any) -> Callable[[Op], Op]:
    """Declares a primitive, for which every backend has a kernel. `traits` are the other fields of `OpSpec`."""

    def declare(definition: Op) -> Op:
        @functools.wraps(definition)
        def call(*operands: Any, **attributes: Any) -> Any:
            if isinstance(operands[0], Symbol):
                return operands[0].emit(call, operands, attributes)
            return definition(*operands, **attributes)

        SPECS[call] = OpSpec(width, **traits)
        return call

    return declare


def composite(**traits: Any) -> Callable[[Op], Op]:
    """Declares an op whose definition calls only other ops. That is also its decomposition, and gives its width."""

    def declare(definition: Op) -> Op:
        def width(*widths: int, **attributes: Any) -> int:
            return definition(*map(_Width, widths), **attributes).width

        return op(width, decomposition=definition, **traits)(definition)

    return declare


@dataclass
class _Width(Symbol):
    width: int

    def emit(self, op: Op, operands: tuple[Any, ...], attributes: dict[str, Any]) -> "_Width":
        return _Width(SPECS[op].width(*(x.width for x in operands), **attributes))


# For width rules


def require(condition: object, message: str) -> None:
    if not condition:
        raise InvalidProgramError(message)


def same_width(*widths: int, **_: Any) -> int:
    require(len(set(widths)) == 1 and widths[0] != INDEX, f"it cannot take values of widths {list(widths)}")
    return widths[0]


def require_index(width: int) -> None:
    require(width == INDEX, "it takes ids, positions or flags where it is given a row of floats")


def require_vector(weight: Weight | None, size: int) -> None:
    fits = weight is None or (isinstance(weight, FloatWeight) and weight.shape == (size,))
    require(fits, f"its bias or gain must be the WeightName of {size} floats")


def whole_runs(width: int, size: int) -> int:
    require(size > 0 and same_width(width) % size == 0, f"{width} columns are not whole runs of {size}")
    return width // size
