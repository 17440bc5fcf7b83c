"""Spends a mean number of bits on the groups of linears that are most sensitive to rounding.

To second order, a group's sensitivity is the variance of its outputs' errors times their Fisher information, as in
HAWQ-V2 (Dong et al., 2020). Each further bit divides that variance by four.
"""

import itertools
from collections.abc import Collection, Iterable, Sequence
from math import prod

import torch

from infopt.calibration import gradients
from infopt.calibration.context import Context
from infopt.calibration.stream import Stream, first_tokens
from infopt.calibration.study import Study
from infopt.ir import Program
from infopt.ir.ports import graph_input
from infopt.ir.program import attributes
from infopt.ir.weights.packing import BLOCK, PLANES

from .calibrated import matrix_parts, own_groups, prepare, weights_of
from .gptq import Gptq

_TOKENS = 4096


Sensitivities = dict[tuple[str, ...], float]
"""By the names of a group's weights: the KL divergence of rounding it alone, up to a factor that follows the width."""


def spend(program: Program, sensitivities: Sensitivities, mean: float, allowed: Sequence[int]) -> dict[str, int]:
    """A width for each weight."""
    widths = allocate(list(sensitivities.values()), [count(program, *names) for names in sensitivities], mean, allowed)
    return by_name(sensitivities, widths)


def count(program: Program, *names: str) -> int:
    """The values in these weights."""
    return sum(prod(program.weights[name].shape) for name in names)


def by_name(groups: Iterable[tuple[str, ...]], widths: Sequence[int]) -> dict[str, int]:
    return {name: width for names, width in zip(groups, widths, strict=True) for name in names}


def measure_sensitivities(program: Program, chosen: Collection[str], context: Context) -> Sensitivities:
    topic = ("quantize sensitivities", *map(str, chosen))
    stored = Study(program, context).remember_json(topic, lambda: [*_estimate(program, chosen, context).items()])
    return {tuple(names): each for names, each in stored}


def _estimate(program: Program, chosen: Collection[str], context: Context) -> Sensitivities:
    groups, sequences = own_groups(program, chosen), first_tokens(context.calibration, _TOKENS)
    lookups = [node for node in graph_input(program.main, "ids").users if attributes(node)["table"] in chosen]
    batches = context.progress.track(gradients.gradient_batches(sequences), "Measuring sensitivity")
    fisher = gradients.sensitivities(program, batches, [*lookups, *itertools.chain(*groups)], context.seed)

    # A lookup may come after some linears, and a stream cannot go back, so the lookups have their own.
    stream = Stream(program, sequences)
    energies = {node: torch.cat(stream.values(node)).square().mean(0) for node in sorted(lookups)}
    stream, found, gains = Stream(program, sequences), Sensitivities(), {}
    for group in context.progress.track(groups, "Estimating rounding errors"):
        transform, hessian = prepare(program, group, stream, context.seed)
        gptq = Gptq(hessian, BLOCK)
        parts = (part for name in weights_of(group) for part in matrix_parts(program, name))
        variances = torch.cat([gptq.error_variances(transform.of_weights(part)) for part in parts])
        names = tuple(weights_of(group))
        information = torch.cat([fisher[linear] for linear in group])
        if experts := attributes(group[0]).get("experts"):  # A token meets a typical expert in each of its choices.
            variances = variances.view(experts, -1).mean(0).repeat(len(information) * experts // len(variances))
        found[names], gains[names] = float(variances @ information), transform.gain
    for node, energy in energies.items():
        # A table that is tied to the head is rounded in the head's basis, so its errors come back times that gain.
        names = (str(attributes(node)["table"]),)
        squares = gains.get(names, torch.ones_like(energy)).square()
        found[names] = found.get(names, 0) + float((energy / squares).mean() * (squares @ fisher[node]))
    return found


def allocate(
    sensitivities: Sequence[float], sizes: Sequence[int], mean: float, allowed: Sequence[int] = (*PLANES,)
) -> list[int]:
    """From the narrowest width, take the steps up that fit, in order of the KL divergence saved by each bit spent."""
    steps = [
        (each * (4.0**-narrow - 4.0**-wide) / (size * (wide - narrow)), group, narrow, wide)
        for group, (each, size) in enumerate(zip(sensitivities, sizes, strict=True))
        for narrow, wide in itertools.pairwise(allowed)
    ]
    widths, room = [allowed[0]] * len(sizes), (mean - allowed[0]) * sum(sizes)
    for _, group, narrow, wide in sorted(steps, key=lambda step: (-step[0], step[2])):
        if widths[group] == narrow and (cost := sizes[group] * (wide - narrow)) <= room:
            widths[group], room = wide, room - cost
    return widths
