"""Recognizes rotary embeddings by what they compute, however a model pairs its columns and spells the products.

A sum `a * wave + b * other wave` may be half a head, so it is only noted. The op is written once whole heads are read.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from infopt.capture.export import TOKENS
from infopt.capture.terms import NoCanonicalForm
from infopt.capture.views import View, Views, join, split
from infopt.ir import ops

_TOLERANCE = 1e-3


@dataclass(frozen=True, eq=False)
class _Turned:
    """Columns that are `amplitude * (own * cos(frequency * position) + partner * sin(frequency * position))`."""

    own: Tensor
    partners: Tensor
    frequencies: Tensor
    amplitude: float


def probe_positions(max_context: int) -> Tensor:
    """0, then powers of two, whose products with a frequency are exact, and then the last position."""
    exponents = torch.linspace(0, math.floor(math.log2(max_context - 1)), TOKENS - 2).round()
    return torch.tensor([0, *(2**exponents).long().tolist(), max_context - 1])


def turned(views: Views, products: list[tuple[View, Tensor]]) -> View | None:
    """The sum of two products, if it is a rotation. Each is a view, negative where it is negated, and its wave.

    The waves' token axis has the `probe_positions`.
    """
    first, second, *waves = torch.broadcast_tensors(
        *(x for x, _ in products), *(x.sign() * wave for x, wave in products)
    )
    (own, tokens), (partners, _) = split(first.abs()), split(second.abs())
    cos, sin = (wave.movedim(-tokens.ndim, 0).flatten(1).double() for wave in waves)
    if not cos[0].any():
        own, partners, cos, sin = partners, own, sin, cos
    amplitude, positions = float(cos[0, 0]), probe_positions(views.program.max_context)
    if amplitude <= 0:
        return None
    # The angle at position 1 gives a rough frequency, which tells how many whole turns a late angle has made.
    rough, late = torch.atan2(sin[1], cos[1]), positions[-2]
    error = (torch.atan2(sin[-2], cos[-2]) - late * rough + math.pi) % math.tau - math.pi
    frequencies = torch.where(rough == 0, 0, rough + error / late).float()
    angles = positions[:, None] * frequencies
    if (torch.stack([angles.cos(), angles.sin()]) - torch.stack([cos, sin]) / amplitude).abs().max() > _TOLERANCE:
        return None
    noted = _Turned(own.flatten(), partners.flatten(), frequencies, amplitude)
    return join(views.columns(noted, own.numel()).view(own.shape), tokens)


def with_rotary(views: Views, view: View) -> View:
    """The same numbers, with any noted rotation computed. The last axis is a head."""
    columns, tokens = split(view)
    heads = columns.reshape(-1, columns.shape[-1])
    own, partners, frequencies, amplitudes = heads.clone(), torch.zeros_like(heads), torch.zeros(heads.shape), set()
    for noted, is_own, places in views.owners(heads):
        if isinstance(noted, _Turned):
            own[is_own], partners[is_own] = noted.own[places], noted.partners[places]
            frequencies[is_own] = noted.frequencies[places]
            amplitudes.add(noted.amplitude)
    if not amplitudes:
        return view
    # The op has the first column of each pair, from which the sine term is taken away, then the second, then the rest.
    is_first = (frequencies[0] < 0) | ((frequencies[0] == 0) & (own[0] < partners[0]))
    firsts = is_first.nonzero().flatten()
    seconds = (own[0] == partners[0, firsts, None]).long().argmax(1)
    order = torch.cat([firsts, seconds, (partners[0] == 0).nonzero().flatten()])
    is_regular = (
        len(amplitudes) == 1
        and sorted(order.tolist()) == list(range(heads.shape[1]))
        and torch.equal(own[:, seconds], partners[:, firsts])
        and torch.equal(own[:, firsts], partners[:, seconds])
        and torch.equal(frequencies[:, seconds], -frequencies[:1, firsts].expand(len(heads), -1))
        and torch.equal(frequencies[:, firsts], -frequencies[:, seconds])
    )
    if not is_regular:
        raise NoCanonicalForm("reads a rotary embedding that does not turn the same pairs of columns in every head")
    stored = views.store("rotary_frequencies", frequencies[0, seconds])
    given = {"head_size": heads.shape[1], "frequencies": stored, "amplitude": amplitudes.pop()}
    node = views.emit(ops.rotary, views.gather(own[:, order]), views.positions, **given)
    return join(views.columns(node).view(heads.shape)[:, order.argsort()].view(columns.shape), tokens)
