"""What the GPU computes, as tensor expressions with no schedule. Values are float32 `[tokens, width]`."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

from tvm import te, tirx

from infopt.ir.weights.packing import PLANES

from .weights import Matrix

Tensor = Any
Expr = Any

_SPARSE_PART = 64
"""The inputs that one thread of a sparse product goes through."""
_TOP_GROUP = 64


def number(value: float, dtype: str = "float32") -> Expr:
    return tirx.const(value, dtype)


def total(shape: Sequence[Expr], length: Expr, term: Callable[..., Expr], name: str = "total") -> Tensor:
    """For each place in `shape`, the sum of `term(*place, step)` over `length` steps."""
    step = te.reduce_axis((number(0, "int64"), _extent(length)), "step")
    return te.compute(list(map(_extent, shape)), lambda *place: te.sum(term(*place, step), step), name)


def table(shape: Sequence[Expr], entry: Callable[..., Expr], name: str = "entry") -> Tensor:
    return te.compute(list(map(_extent, shape)), lambda *place: entry(*place), name)


def _extent(size: Expr) -> Expr:
    return number(size, "int64") if isinstance(size, int) else size


# Rows


def _sigmoid(x: Expr) -> Expr:
    return 1 / (1 + te.exp(-x))


def tanh(x: Expr) -> Expr:
    """CUDA's own is good to only three digits when it is compiled for speed."""
    return 2 * _sigmoid(2 * x) - 1


def _clamp(x: Expr, low: float | None = None, high: float | None = None) -> Expr:
    x = x if low is None else te.if_then_else(x < number(low), number(low), x)
    return x if high is None else te.if_then_else(x > number(high), number(high), x)


POINTWISE: dict[str, Callable[..., Expr]] = {
    "add": tirx.Add,
    "clamp": _clamp,
    "div": tirx.Div,
    "exp": te.exp,
    "gelu": lambda x: x / 2 * (1 + te.erf(x / math.sqrt(2))),
    "gelu_tanh": lambda x: x * _sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x * x * x)),
    "log": te.log,
    "mul": tirx.Mul,
    "relu": lambda x: _clamp(x, low=0.0),
    "scale": lambda x, factor: x * number(factor),
    "select": lambda test, x, y: te.if_then_else(test > 0, x, y),
    "shift": lambda x, amount: x + number(amount),
    "sigmoid": _sigmoid,
    "silu": lambda x: x * _sigmoid(x),
    "sqrt": te.sqrt,
    "sub": tirx.Sub,
    "tanh": tanh,
}
"""The pointwise primitives and the activations, by name. Each takes its op's operands and attributes."""


def pointwise(function: Callable[..., Expr], *operands: Tensor) -> Tensor:
    """An operand with fewer axes than the first is repeated along the leading ones."""
    return table(operands[0].shape, lambda *place: function(*(x[place[-len(x.shape) :]] for x in operands)))


def columns(x: Tensor, start: int, width: int) -> Tensor:
    return x if width == int(x.shape[1]) else table([x.shape[0], width], lambda token, at: x[token, start + at])


def rearrange(values: Sequence[Tensor], runs: int, pieces: Sequence[Sequence[int]]) -> Tensor:
    *offsets, size = itertools.accumulate((length for _, _, length, _, _ in pieces), initial=0)

    def entry(token: Expr, at: Expr) -> Expr:
        run, inner, found = at // size, at % size, None
        for offset, (operand, start, _, step, stride) in zip(offsets, pieces, strict=True):
            own = values[operand][token, start + run * stride + (inner - offset) * step]
            found = own if found is None else te.if_then_else(inner >= offset, own, found)
        return found

    return table([values[0].shape[0], runs * size], entry)


def sum_runs(x: Tensor, size: int) -> Tensor:
    return total([x.shape[0], int(x.shape[1]) // size], size, lambda token, run, at: x[token, run * size + at])


def runs(x: Tensor, size: int) -> Tensor:
    return table([x.shape[0], int(x.shape[1]) // size, size], lambda token, run, at: x[token, run * size + at])


def flat(x: Tensor) -> Tensor:
    tokens, count, size = x.shape
    return table([tokens, count * size], lambda token, at: x[token, at // size, at % size])


def normalize(x: Tensor, is_centred: bool, eps: float, gain: Tensor | None, bias: Tensor | None) -> Tensor:
    """Along the last axis."""
    *outer, size = x.shape
    share = 1 / int(size)
    sums = total(outer, size, lambda *place: x[place]) if is_centred else None

    def centred(*place: Expr) -> Expr:
        return x[place] - sums[place[:-1]] * share if sums is not None else x[place]

    squares = total(outer, size, lambda *place: centred(*place) * centred(*place), "squares")
    y = table(x.shape, lambda *place: centred(*place) * te.rsqrt(squares[place[:-1]] * share + eps))
    y = y if gain is None else pointwise(tirx.Mul, y, gain)
    return y if bias is None else pointwise(tirx.Add, y, bias)


def rotary(x: Tensor, positions: Tensor, waves: Tensor, head_size: int) -> Tensor:
    pairs = int(waves.shape[2])

    def turned(token: Expr, at: Expr) -> Expr:
        inner = at % head_size
        cos, sin = (waves[positions[token], kind, inner % pairs] for kind in range(2))
        partner = te.if_then_else(inner < pairs, -x[token, at + pairs], x[token, at - pairs])
        return te.if_then_else(inner < 2 * pairs, x[token, at] * cos + partner * sin, x[token, at])

    return table(x.shape, turned)


def hadamard(x: Tensor, size: int) -> Tensor:
    def term(token: Expr, at: Expr, step: Expr) -> Expr:
        sign = 1 - 2 * (te.popcount((at & step).astype("uint32")) & 1).astype("float32")
        return x[token, at // size * size + step] * sign * size**-0.5

    return total(x.shape, size, term)


def sparsify(x: Tensor, generated: Tensor, thresholds: Tensor) -> Tensor:
    def kept(token: Expr, at: Expr) -> Expr:
        return te.if_then_else(te.all(generated[token] > 0, te.abs(x[token, at]) < thresholds[at]), 0.0, x[token, at])

    return table(x.shape, kept)


# Matrices


def weight_at(matrix: Matrix, tensors: Sequence[Tensor], output: Expr, input: Expr) -> Expr:
    row, column = (input, output) if matrix.is_input_major else (output, input)
    if not matrix.bits:
        stored = tensors[0][row, column]
        is_bfloat16 = tensors[0].dtype == "uint16"
        return tirx.reinterpret("float32", stored.astype("uint32") << 16) if is_bfloat16 else stored.astype("float32")
    code, place = number(0, "uint32"), 0
    for plane, size in zip(tensors, PLANES[matrix.bits], strict=False):
        word, shift = plane[row, column // (32 // size)], (column % (32 // size) * size).astype("uint32")
        code, place = code | ((word >> shift) & number(2**size - 1, "uint32")) << number(place, "uint32"), place + size
    group = input // matrix.group_size
    scale = tensors[-1][(group, output) if matrix.is_input_major else (output, group)]
    return (code.astype("float32") - 2 ** (matrix.bits - 1)) * scale.astype("float32")


def lookup(index: Tensor, offset: int, default_row: int | None, matrix: Matrix, tensors: Sequence[Tensor]) -> Tensor:
    def entry(token: Expr, at: Expr) -> Expr:
        row = index[token] + offset
        if default_row is not None:
            row = te.if_then_else(row < matrix.outputs, row, number(default_row, "int64"))
        return weight_at(matrix, tensors, row, at)

    return table([*index.shape, matrix.inputs], entry)


def block_product(x: Tensor, weight: Tensor) -> Tensor:
    blocks, inputs, outputs = map(int, weight.shape)

    def term(token: Expr, at: Expr, row: Expr) -> Expr:
        return x[token, at // outputs * inputs + row] * weight[at // outputs, row, at % outputs]

    return total([x.shape[0], blocks * outputs], inputs, term)


def product(x: Tensor, matrix: Matrix, tensors: Sequence[Tensor]) -> Tensor:
    """The weights are decoded to the type of `x` as they are read. dlight knows that step by its name."""
    shape = [matrix.outputs, matrix.inputs]
    weights = table(shape, lambda *place: weight_at(matrix, tensors, *place).astype(x.dtype), "dequantize")

    def term(token: Expr, output: Expr, input: Expr) -> Expr:
        return x[token, input].astype("float32") * weights[output, input].astype("float32")

    return total([x.shape[0], matrix.outputs], matrix.inputs, term, "product")


def sparse_parts(x: Tensor, matrix: Matrix, tensors: Sequence[Tensor]) -> Tensor:
    """`[tokens, parts, outputs]`, to be summed over the parts. The weights of an input of zero are never read."""

    def term(token: Expr, part: Expr, output: Expr, step: Expr) -> Expr:
        input = part * _SPARSE_PART + step
        active = te.if_then_else(x[token, input] != 0, x[token, input] * weight_at(matrix, tensors, output, input), 0.0)
        return te.if_then_else(input < matrix.inputs, active, 0.0)

    shape = [x.shape[0], -(-matrix.inputs // _SPARSE_PART), matrix.outputs]
    return total(shape, _SPARSE_PART, term)


def sum_parts(parts: Tensor) -> Tensor:
    tokens, count, width = parts.shape
    return total([tokens, width], count, lambda token, at, part: parts[token, part, at])


# The greatest logits. They lie in the groups that have the greatest maxima, so only those are ranked.


def _ordered(logit: Expr) -> Expr:
    """A NaN comes first, so that it is noticed."""
    return te.if_then_else(tirx.isnan(logit), number(math.inf), logit)


def _logit_at(logits: Tensor, row: Expr, token: Expr) -> Expr:
    return te.if_then_else(token < logits.shape[1], _ordered(logits[row, token]), number(-math.inf))


def group_maxima(logits: Tensor) -> Tensor:
    step, shape = te.reduce_axis((0, _TOP_GROUP)), [logits.shape[0], -(-int(logits.shape[1]) // _TOP_GROUP)]
    return table(shape, lambda row, group: te.max(_logit_at(logits, row, group * _TOP_GROUP + step), step))


def members(groups: Tensor) -> Tensor:
    shape = [groups.shape[0], groups.shape[1] * _TOP_GROUP]
    return table(shape, lambda row, at: groups[row, at // _TOP_GROUP] * _TOP_GROUP + at % _TOP_GROUP)


def logits_of(logits: Tensor, tokens: Tensor) -> Tensor:
    return table(tokens.shape, lambda row, at: _logit_at(logits, row, tokens[row, at]))


def ranks(x: Tensor) -> Tensor:
    """How many values of its row come before each, in falling order."""

    def is_before(row: Expr, own: Expr, other: Expr) -> Expr:
        is_tied = te.all(x[row, other] == x[row, own], other < own)
        return te.any(x[row, other] > x[row, own], is_tied).astype("int32")

    return total(x.shape, x.shape[1], is_before)


def firsts(ranks: Tensor, count: int) -> Tensor:
    """The places that have the first ranks, in order."""
    rows, length = ranks.shape
    shape = [rows, min(count, int(length))]
    return total(shape, length, lambda row, rank, at: (ranks[row, at] == rank).astype("int64") * at)


def take(x: Tensor, places: Tensor) -> Tensor:
    return table(places.shape, lambda row, at: x[row, places[row, at]])
