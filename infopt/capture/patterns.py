"""Recognizes the ops that transformers spells out in elementary arithmetic. Each matcher may decline with None.

What is declined is still captured, as primitives. But passes know a norm or an activation, and it has a faster kernel.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from infopt.capture.terms import Term
from infopt.ir import ops

_ARITHMETIC = {"add", "mul", "div", "pow", "tanh", "erf", "sigmoid"}
_MOST_TERMS = 10


@dataclass(frozen=True)
class Norm:
    x: Term
    kind: str
    eps: float


def match_norm(term: Term) -> Norm | None:
    """`x * rsqrt(mean(x ** 2) + eps)`, before any gain. It is a layer norm if `x` has had its mean taken away."""
    match term:
        case Term("mul", x, Term("rsqrt", variance) | Term("pow", variance, -0.5)):
            match variance:
                case Term("add", Term("mean", Term("pow", squared, 2), [-1]), float(eps)):
                    if (source := _before_centring(x)) and source is _before_centring(squared):
                        return Norm(source, "layer", eps)
                    return Norm(x, "rms", eps) if squared is x else None
    return None


def _before_centring(term: Term) -> Term | None:
    match term:
        case Term("sub", x, Term("mean", averaged, [-1])) if averaged is x:
            return x
    return None


@dataclass(frozen=True)
class CausalConv:
    x: Term
    name: str | None
    taps: Tensor
    """`[taps, channels]`."""
    bias: Term | None


def match_causal_conv(term: Term) -> CausalConv | None:
    """A convolution of each channel by itself, which is padded on both sides and then cut to its first results."""
    match term:
        case Term("slice", Term("conv1d", x, weight, bias) as conv, 2, 0 | None) if term.shape == x.shape:
            stride, padding, dilation = (conv.argument(3 + n, "", [plain])[0] for n, plain in enumerate((1, 0, 1)))
            is_depthwise = weight.is_constant and (weight.shape[1], stride) == (1, 1)
            if is_depthwise and padding == dilation * (weight.shape[2] - 1):
                taps = weight.value().new_zeros(padding + 1, weight.shape[0])
                taps[::dilation] = weight.value()[:, 0].T
                return CausalConv(x, weight.parameter, taps, bias)
    return None


def match_activation(term: Term) -> tuple[Term, str] | None:
    """The input and the kind of an activation that is written as a formula, which is known by its values."""
    inner: set[Term] = set()
    inputs: set[Term] = set()

    def visit(each: Any) -> None:
        if isinstance(each, Term) and not each.is_constant and len(inner) <= _MOST_TERMS:
            is_inner = each.op in _ARITHMETIC and each not in inputs
            (inner if is_inner else inputs).add(each)
            for argument in each.args if is_inner else ():
                visit(argument)

    # It is `x` times a gate, where a half may be folded into either.
    if term.op != "mul" or not isinstance(x := term.first, Term):
        return None
    inputs.add(x := x.first if x.op == "mul" and x.second == 0.5 else x)
    visit(term)
    if inputs != {x} or not 2 <= len(inner) <= _MOST_TERMS:
        return None
    samples = torch.linspace(-6, 6, 49, dtype=torch.float64)

    def value(each: Term) -> Tensor:
        return samples if each is x else each.value().double() if each.is_constant else each.call(value)

    if any(isinstance(a, Term) and a.is_constant and a.shape for each in inner for a in each.args):
        return None
    found = value(term)
    kinds = (kind for kind, function in ops.ACTIVATIONS.items() if (function(samples) - found).abs().max() < 1e-6)
    return next(((x, kind) for kind in kinds), None)
