"""Ops that are written in other ops. One declaration here is captured, verified, stored and run on every backend."""

from functools import partial

from torch import Tensor

from infopt.ir.ops.columns import Piece, rearrange, sum_runs
from infopt.ir.ops.experts import take, top_k
from infopt.ir.ops.pointwise import activation, add, clamp, div, exp, log, mul, scale, select, shift, sqrt, sub
from infopt.ir.ops.self_attention import rotary
from infopt.ir.ops.spec import composite, width_of
from infopt.ir.weights import Weight

_pointwise = partial(composite, is_by_column=True)


@_pointwise(aten="neg")
def negate(x: Tensor) -> Tensor:
    return scale(x, factor=-1.0)


@_pointwise(aten="abs")
def absolute(x: Tensor) -> Tensor:
    return select(x, x, negate(x))


@_pointwise(aten="reciprocal")
def reciprocal(x: Tensor) -> Tensor:
    return div(clamp(x, low=1.0, high=1.0), x)


@_pointwise(aten="rsqrt")
def rsqrt(x: Tensor) -> Tensor:
    return reciprocal(sqrt(x))


@_pointwise(aten="expm1")
def expm1(x: Tensor) -> Tensor:
    return shift(exp(x), amount=-1.0)


@_pointwise()
def maximum(x: Tensor, y: Tensor) -> Tensor:
    return select(sub(x, y), x, y)


@_pointwise()
def minimum(x: Tensor, y: Tensor) -> Tensor:
    return select(sub(x, y), y, x)


@_pointwise(aten="softplus")
def softplus(x: Tensor) -> Tensor:
    """`log(1 + exp(x))`, in a form that cannot overflow."""
    return add(clamp(x, low=0.0), log(shift(exp(negate(absolute(x))), amount=1.0)))


@_pointwise(aten="log_sigmoid")
def log_sigmoid(x: Tensor) -> Tensor:
    return negate(softplus(negate(x)))


@_pointwise(aten="mish")
def mish(x: Tensor) -> Tensor:
    return mul(x, activation(softplus(x), kind="tanh"))


@_pointwise(aten="leaky_relu")
def leaky_relu(x: Tensor, *, slope: float = 0.01) -> Tensor:
    return select(x, x, scale(x, factor=slope))


@_pointwise(aten="hardtanh")
def hardtanh(x: Tensor, *, low: float = -1.0, high: float = 1.0) -> Tensor:
    return clamp(x, low=low, high=high)


@_pointwise(aten="hardswish")
def hardswish(x: Tensor) -> Tensor:
    return mul(x, clamp(shift(scale(x, factor=1 / 6), amount=0.5), low=0.0, high=1.0))


@composite()
def softmax(x: Tensor, *, size: int) -> Tensor:
    """Over each run of `size` columns."""

    def spread(each_run: Tensor) -> Tensor:
        return rearrange(each_run, runs=width_of(x) // size, pieces=(Piece(0, 0, size, step=0, stride=1),))

    powers = exp(sub(x, spread(take(x, top_k(x, k=1, size=size), size=size))))
    return div(powers, spread(sum_runs(powers, size=size)))


@composite()
def long_rotary(
    x: Tensor,
    positions: Tensor,
    is_long: Tensor,
    *,
    head_size: int,
    frequencies: Weight,
    long_frequencies: Weight,
    amplitude: float,
) -> Tensor:
    """LongRoPE (Ding et al., 2024): every token of a long sequence turns by other frequencies, the first ones too."""
    long, short = (
        rotary(x, positions, head_size=head_size, frequencies=each, amplitude=amplitude)
        for each in (long_frequencies, frequencies)
    )
    return select(rearrange(is_long, runs=1, pieces=(Piece(0, 0, width_of(x), step=0),)), long, short)
