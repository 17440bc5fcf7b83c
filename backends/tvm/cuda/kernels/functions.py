"""The pointwise ops, on float32. Each passes NaN through."""

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass

from tvm import tirx

from .dsl import Expr, exp2, let, select

LOG2_E = 1 / math.log(2)


def exp(x: Expr) -> Expr:
    return exp2(x * LOG2_E)


def square(x: Expr) -> Expr:
    return x * x


def _sigmoid(x: Expr) -> Expr:
    return 1 / (1 + exp(-x))


def _clamp(x: Expr, low: float | None = None, high: float | None = None) -> Expr:
    x = x if low is None else let(select(x < float(low), float(low), x))
    return x if high is None else select(x > float(high), float(high), x)


POINTWISE: dict[str, Callable[..., Expr]] = {
    "add": operator.add,
    "bias": operator.add,
    "clamp": _clamp,
    "div": operator.truediv,
    "exp": exp,
    "gain": operator.mul,
    "gelu": lambda x: x / 2 * (1 + tirx.erf(x / math.sqrt(2))),
    "gelu_tanh": lambda x: x * _sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x * x * x)),
    "log": tirx.log,
    "mul": operator.mul,
    "relu": lambda x: _clamp(x, low=0.0),
    "scale": lambda x, factor: x * float(factor),
    "select": lambda test, x, y: select(test > 0, x, y),
    "shift": lambda x, amount: x + float(amount),
    "sigmoid": _sigmoid,
    "silu": lambda x: x * _sigmoid(x),
    "sqrt": tirx.sqrt,
    "sub": operator.sub,
    "tanh": tirx.tanh,
}
"""The primitives and the activations, by name. Each takes its op's operands, then any vector, then its attributes."""


@dataclass(frozen=True)
class Function:
    name: str
    attributes: tuple[tuple[str, float | None], ...] = ()

    def __call__(self, *operands: Expr) -> Expr:
        return let(POINTWISE[self.name](*map(let, operands), **dict(self.attributes)))
