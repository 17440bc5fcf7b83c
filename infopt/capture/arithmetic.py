"""Elementwise arithmetic and reductions on views, where an operand may also be a number or a constant."""

import functools
from typing import Any

import torch
from torch import Tensor

from infopt.capture.export import TOKENS
from infopt.capture.terms import NoCanonicalForm, Term, scalar
from infopt.capture.views import View, Views, best_order, join, split
from infopt.ir import ops
from infopt.ir.ops.spec import Op
from infopt.ir.program import attributes, operands

Operand = View | Term | float
"""A term here is a constant."""

_MOST_ADDENDS = 16
"""An axis up to this long is summed as whole slices, which need not be moved first."""


class Arithmetic:
    def __init__(self, views: Views) -> None:
        self._views = views

    def apply(self, op: Op, *inputs: Operand) -> View:
        tokens = split(next(x for x in inputs if isinstance(x, Tensor)))[1]
        return self._views.pointwise(op, *(x if isinstance(x, Tensor) else self.constant(x, tokens) for x in inputs))

    def constant(self, x: Term | float, tokens: Tensor) -> View:
        name = x.parameter if isinstance(x, Term) else None
        return join(self._views.table(name, _for_any_token(x, tokens)[None]), tokens)

    def add(self, x: Operand, y: Operand) -> View:
        x, y = (x, y) if isinstance(x, Tensor) else (y, x)
        assert isinstance(x, Tensor)
        if isinstance(y, Tensor):
            return self.apply(ops.add, x, y)
        if (amount := scalar(y)) is not None:
            return self._views.pointwise(ops.shift, x, amount=amount) if amount else x
        return self._with_vector(ops.bias, x, y)

    def mul(self, x: Operand, y: Operand) -> View:
        x, y = (x, y) if isinstance(x, Tensor) else (y, x)
        assert isinstance(x, Tensor)
        if isinstance(y, Tensor):
            return self.apply(ops.mul, x, y)
        if (factor := scalar(y)) is not None:
            return x if factor == 1 else self._views.pointwise(ops.scale, x, factor=factor)
        return self._with_vector(ops.gain, x, y)

    def sub(self, x: Operand, y: Operand) -> View:
        if not isinstance(y, Tensor) and (amount := scalar(y)) is not None:
            return self.add(x, -amount)
        return self.apply(ops.sub, x, y)

    def div(self, x: Operand, y: Operand) -> View:
        if not isinstance(y, Tensor) and (divisor := scalar(y)):
            return self.mul(x, 1 / divisor)
        return self.apply(ops.div, x, y)

    def power(self, x: View, exponent: float | None) -> View:
        if exponent in (1, 2, 3, 4):
            return functools.reduce(self.mul, [x] * int(exponent))
        roots = {0.5: ops.sqrt, -0.5: ops.composites.rsqrt, -1: ops.composites.reciprocal}
        if exponent not in roots:
            raise NoCanonicalForm(f"has the exponent {exponent}")
        return self.apply(roots[exponent], x)

    def sum(self, x: View, axis: int) -> View:
        """It keeps the axis."""
        if axis % x.ndim == x.ndim - split(x)[1].ndim:
            raise NoCanonicalForm("mixes tokens")
        if x.shape[axis] <= _MOST_ADDENDS and axis % x.ndim != x.ndim - 1:
            return functools.reduce(self.add, x.split(1, axis))
        return self._views.along_rows(ops.sum_runs, x.movedim(axis, -1), size=x.shape[axis]).movedim(-1, axis)

    def mean(self, x: View, axis: int) -> View:
        return self.div(self.sum(x, axis), x.shape[axis])

    def variance(self, x: View, axis: int, correction: int) -> View:
        squares = self.power(self.sub(x, self.mean(x, axis)), 2)
        return self.div(self.sum(squares, axis), x.shape[axis] - correction)

    def matmul(self, x: View, y: View) -> View:
        """Of two small matrices that each token has, as a sum of outer products."""
        if x.shape[-1] > _MOST_ADDENDS or min(split(each)[1].ndim for each in (x, y)) <= 2:
            raise NoCanonicalForm("multiplies two activations, and not as causal softmax attention does")
        return functools.reduce(self.add, map(self.mul, x.split(1, -1), y.split(1, -2)))

    def _with_vector(self, op: Op, x: View, constant: Any) -> View:
        """A vector becomes the gain or the bias of a norm or a linear that has none yet."""
        views, (columns, tokens) = self._views, split(x)
        columns, numbers = torch.broadcast_tensors(columns, _for_any_token(constant, tokens))
        order = best_order([columns])
        node, vector = views.gather(columns.flatten()[order]), numbers.flatten()[order]
        given, slot = attributes(node), "weight" if op is ops.gain else "bias"
        runs = vector.view(-1, given["size"] if node.target is ops.norm else len(vector))
        has_room = node.target in (ops.norm, ops.linear) and given[slot] is None and given["bias"] is None
        if has_room and (runs == runs[0]).all():
            given[slot] = views.store(constant.parameter, runs[0].clone())
            node = views.emit(node.target, *operands(node), **given)  # type: ignore[arg-type]
        else:
            node = views.emit(op, node, weight=views.store(constant.parameter, vector))
        return join(views.columns(node)[order.argsort()].view(columns.shape), tokens)


def _for_any_token(constant: Term | float, tokens: Tensor) -> Tensor:
    """Its numbers, with a token axis of one."""
    value = constant.value() if isinstance(constant, Term) else torch.tensor(float(constant))
    value = value if value.is_floating_point() else value.float()
    value = value.reshape(*[1] * (tokens.ndim - value.ndim), *value.shape)
    first = value.narrow(-tokens.ndim, 0, 1)
    if value.shape[-tokens.ndim] == TOKENS and (value != first).any():
        raise NoCanonicalForm("has a constant that differs from token to token, and is not made from their positions")
    return first
