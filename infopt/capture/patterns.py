"""Recognizes the ops that transformers spells out in elementary arithmetic. Each matcher may decline with None."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from infopt.capture.terms import Term


@dataclass(frozen=True)
class RmsNorm:
    x: Term
    eps: float


@dataclass(frozen=True)
class Rotary:
    x: Term
    frequencies: Tensor
    amplitude: float


def match_rms_norm(term: Term) -> RmsNorm | None:
    """`x * rsqrt(mean(x ** 2) + eps)`, before any gain."""
    match term:
        case Term("mul", x, Term("rsqrt", variance) | Term("pow", variance, -0.5)):
            match variance:
                case Term("add", Term("mean", Term("pow", squared, 2), [-1]), float(eps)) if squared is x:
                    return RmsNorm(x, eps)
    return None


def match_gelu_tanh(term: Term) -> Term | None:
    """The input of `0.5 * x * (1 + tanh(sqrt(2 / pi) * (x + 0.044715 * x ** 3)))`."""
    match term:
        case Term("mul", Term("mul", x, 0.5), Term("add", Term("tanh", Term("mul", cubic, float(slope))), 1)):
            match cubic:
                case Term("add", linear, Term("mul", Term("pow", cubed, 3), 0.044715)) if linear is cubed is x:
                    return x if math.isclose(slope, math.sqrt(2 / math.pi), rel_tol=1e-6) else None
    return None


def match_rotary(term: Term) -> Rotary | None:
    """`x * cos + cat(-high half, low half) * sin`, on the whole of a head or on its first columns."""
    match term:
        case Term("cat", [turned, Term("slice", whole) as rest], -1):
            rotary = match_rotary(turned)
            edge = turned.shape[-1]
            if rotary and _columns(rotary.x, whole) == (0, edge) and _columns(rest, whole) == (edge, whole.shape[-1]):
                return Rotary(whole, rotary.frequencies, rotary.amplitude)
        case Term("add", Term("mul", x, Term() as cos), Term("mul", Term("cat", [Term("neg", high), low], -1), sin)):
            size = x.shape[-1]
            if _columns(low, x) == (0, size // 2) and _columns(high, x) == (size // 2, size):
                return _rotary_from_waves(x, cos, sin)
    return None


def _columns(part: Term, whole: Term) -> tuple[int, int] | None:
    """The range of the last axis of `whole` that `part` is."""
    size = whole.shape[-1]
    if part is whole:
        return 0, size
    if part.op == "slice" and part.first is whole and part.second in (-1, len(whole.shape) - 1):
        start, stop, step = slice(*(*part.args[2:], None, None)[:3]).indices(size)
        return (start, stop) if step == 1 else None
    return None


def _rotary_from_waves(x: Term, cos: Term, sin: Term) -> Rotary | None:
    """Read the frequencies off the angles at position 1, and check that they explain both tables."""
    if not cos.sources == sin.sources == {"positions"}:
        return None
    wave = cos
    while isinstance(wave, Term) and wave.op != "cos":
        wave = wave.first[0] if wave.op == "cat" else wave.first
    if not isinstance(wave, Term):
        return None
    size = x.shape[-1]
    frequencies = wave.first.value().flatten(0, -2)[1, : size // 2].clone()
    cosines, sines = cos.value().flatten(0, -2), sin.value().flatten(0, -2)
    amplitude = cosines[0, 0].item()
    angles = torch.arange(len(cosines))[:, None] * frequencies.repeat(2)
    expected, found = torch.stack([angles.cos(), angles.sin()]) * amplitude, torch.stack([cosines, sines])
    if expected.shape != found.shape or not torch.allclose(expected, found, atol=1e-5):
        return None
    return Rotary(x, frequencies, amplitude)
