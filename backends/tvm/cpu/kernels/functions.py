"""Elementary functions on float32 vectors. Each is accurate to about 1e-7 and passes NaN through."""

import math
import operator
from collections.abc import Callable, Sequence

from tvm import tirx

from .dsl import Expr, bitcast, dtype, fma, intrinsic, let, like

_ROUNDER = 1.5 * 2**23
"""Adding this to a small float rounds it to an integer, which is left in the sum's low bits."""


def clamp(x: Expr, low: float | None = None, high: float | None = None) -> Expr:
    x = let(x)
    x = x if low is None else let(tirx.Select(x < like(low, x), like(low, x), x))
    return x if high is None else tirx.Select(x > like(high, x), like(high, x), x)


def absolute(x: Expr) -> Expr:
    return intrinsic(dtype(x), "fabs", x)


def round_to_int32(x: Expr) -> Expr:
    """To the nearest, ties to even. Only the low 22 bits of the result are meaningful."""
    return bitcast(x + like(_ROUNDER, x), "int32")


def _polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    """By Horner's rule, from coefficients that start with the constant term."""
    total = like(coefficients[-1], x)
    for coefficient in reversed(coefficients[:-1]):
        total = fma(total, x, like(coefficient, x))
    return let(total)


def exp(x: Expr) -> Expr:
    """`2 ** n * exp(r)` with `|r| <= ln(2) / 2`. Results stop at 1e-30, clear of slow subnormal numbers."""
    x = let(clamp(x, -69.0, 88.0))
    shifted = let(fma(x, like(1 / math.log(2), x), like(_ROUNDER, x)))
    n = let(shifted - like(_ROUNDER, x))
    coarse = 355 / 512  # Cody and Waite: few enough bits of ln(2) that its product with n is exact.
    r = let(fma(n, like(coarse - math.log(2), x), fma(n, like(-coarse, x), x)))
    bits = bitcast(shifted, "int32")
    power = bitcast(tirx.shift_left(bits + like(127, bits), like(23, bits)), "float32")
    return _polynomial(r, [1 / math.factorial(k) for k in range(8)]) * power


def _times_sigmoid(x: Expr, of: Expr) -> Expr:
    return x / (like(1, x) + exp(of * like(-1, x)))


def tanh(x: Expr) -> Expr:
    """Near zero, where `2 * sigmoid(2x) - 1` would lose its digits, by the series."""
    x = let(x)
    far = _times_sigmoid(like(2, x), x + x) - like(1, x)
    near = x * _polynomial(let(x * x), [1, -1 / 3, 2 / 15, -17 / 315, 62 / 2835])
    return tirx.Select(absolute(x) < like(0.25, x), near, far)


def _gelu(x: Expr) -> Expr:
    """With erfc from Abramowitz and Stegun, formula 7.1.26."""
    size = let(absolute(x))
    t = let(like(1, x) / fma(size, like(0.3275911 / math.sqrt(2), x), like(1, x)))
    series = _polynomial(t, [0, 0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429])
    return _relu(x) - like(0.5, x) * size * series * exp(x * x * like(-0.5, x))


def _gelu_tanh(x: Expr) -> Expr:
    slope = 2 * math.sqrt(2 / math.pi)  # (1 + tanh(u)) / 2 is sigmoid(2u).
    return _times_sigmoid(x, x * fma(x * x, like(0.044715 * slope, x), like(slope, x)))


def _relu(x: Expr) -> Expr:
    return tirx.Select(x < like(0, x), like(0, x), x)


POINTWISE: dict[str, Callable[..., Expr]] = {
    "add": operator.add,
    "clamp": clamp,
    "div": operator.truediv,
    "exp": exp,
    "gelu": _gelu,
    "gelu_tanh": _gelu_tanh,
    "log": lambda x: intrinsic(dtype(x), "log", x),
    "mul": operator.mul,
    "relu": _relu,
    "scale": lambda x, factor: x * like(factor, x),
    "select": lambda test, x, y: tirx.Select(test > like(0, test), x, y),
    "shift": lambda x, amount: x + like(amount, x),
    "sigmoid": lambda x: _times_sigmoid(like(1, x), x),
    "silu": lambda x: _times_sigmoid(x, x),
    "sqrt": lambda x: intrinsic(dtype(x), "sqrt", x),
    "sub": operator.sub,
    "tanh": tanh,
}
"""The pointwise primitives and the activations, by name. Each takes its op's operands and attributes."""
