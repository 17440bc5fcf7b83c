"""Spends a mean number of bits on the groups of linears where rounding does most harm.

To second order, a group's harm is the variance of its outputs' errors times their Fisher information, as in HAWQ-V2
(Dong et al., 2020). Each further bit divides that variance by four.
"""

import itertools
import json
from collections.abc import Sequence
from math import prod

import torch

from infopt.cache import content_key
from infopt.calibration.gradients import gradient_batches, sensitivities
from infopt.calibration.stream import Stream, first_tokens
from infopt.ir import Program
from infopt.ir.packing import PLANES
from infopt.pipeline.base import Context

from .calibrated import Group, matrix_parts, prepare, weights_of, work_key

_TOKENS = 4096


def spend(program: Program, groups: list[Group], mean: float, group_size: int, context: Context) -> dict[str, int]:
    """A width for each weight of `groups`."""
    names = [weights_of(group) for group in groups]
    key = content_key(["harms", work_key(program, group_size, context), json.dumps(names)])
    stored = context.cache.remember(key, lambda: json.dumps(harms(program, groups, group_size, context)).encode())
    sizes = [sum(prod(program.weights[name].shape) for name in each) for each in names]
    widths = allocate(json.loads(stored), sizes, mean)
    return {name: width for each, width in zip(names, widths, strict=True) for name in each}


def harms(program: Program, groups: list[Group], group_size: int, context: Context) -> list[float]:
    """The KL divergence that rounding each group alone would cause, up to a factor that depends only on the width."""
    sequences, linears = first_tokens(context.calibration, _TOKENS), [linear for group in groups for linear in group]
    batches = context.progress.track(gradient_batches(sequences), "Measuring sensitivity")
    fisher, stream, found = sensitivities(program, batches, linears, context.seed), Stream(program, sequences), []
    for group in context.progress.track(groups, "Estimating rounding errors"):
        transform, gptq = prepare(program, group, stream, group_size, context.seed)
        parts = (part for name in weights_of(group) for part in matrix_parts(program, name))
        variances = torch.cat([gptq.error_variances(transform.of_weights(part)) for part in parts])
        found.append(float(variances @ torch.cat([fisher[linear] for linear in group])))
    return found


def allocate(harms: Sequence[float], sizes: Sequence[int], mean: float) -> list[int]:
    """From the narrowest width, take the steps up that fit, in order of harm undone for each bit spent."""
    steps = [
        (harm * (4.0**-narrow - 4.0**-wide) / (size * (wide - narrow)), group, narrow, wide)
        for group, (harm, size) in enumerate(zip(harms, sizes, strict=True))
        for narrow, wide in itertools.pairwise(PLANES)
    ]
    widths, room = [min(PLANES)] * len(sizes), (mean - min(PLANES)) * sum(sizes)
    for _, group, narrow, wide in sorted(steps, key=lambda step: (-step[0], step[2])):
        if widths[group] == narrow and (cost := sizes[group] * (wide - narrow)) <= room:
            widths[group], room = wide, room - cost
    return widths
