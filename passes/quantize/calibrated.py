"""Quantizes group after group, each on the inputs that the groups already quantized give it.

Each group's result is cached under all that came before it, so an interrupted compile resumes where it stopped.
"""

from collections.abc import Collection, Iterator, Mapping
from functools import partial

import safetensors.torch
import torch
from torch import Tensor, fx

from infopt.calibration.context import Context
from infopt.calibration.moments import add_outer_products, mirrored
from infopt.calibration.stream import Stream, statistics_device
from infopt.calibration.study import Study
from infopt.ir import FloatWeight, Program, QuantizedWeight, WeightName, linear_groups, ops
from infopt.ir.program import attributes, operands
from infopt.ir.weights.packing import TILE

from .folding import fold_gains
from .gptq import Gptq
from .transform import Transform

Group = list[fx.Node]

_PART_ELEMENTS = 2**23
"""A large matrix is widened and rounded this much at a time."""


def quantize_calibrated(program: Program, bits: Mapping[str, int], group_size: int, context: Context) -> None:
    """Quantize the weights in `bits` that one group of the main graph's linears reads. Others are left as they are."""
    stream, study = Stream(program, context.calibration), Study(program, context)
    topic: list[object] = ["quantize", group_size]
    for group in context.progress.track(own_groups(program, bits), "Quantizing"):
        names = weights_of(group)
        width = bits[names[0]]
        topic += [*names, width]
        work = partial(_quantize_group, program, group, stream, width, group_size, context.seed)
        stored = safetensors.torch.load(study.remember(topic, work))
        transform = Transform(stored["gain"], _is_sparse(group))
        transform.insert_before(group, gain := WeightName(f"{names[0]}.gain"))
        program.weights[gain] = FloatWeight(transform.gain)
        for name in names:
            outputs, inputs = program.weights[name].shape
            codes, scales = stored[f"{name}.codes"], stored[f"{name}.scales"]
            program.weights[name] = QuantizedWeight((outputs, inputs), codes, scales)
        for lookup in program.nodes(ops.embedding):
            if attributes(lookup)["table"] in names:
                transform.undo_after(lookup, gain)
    fold_gains(program)


def weights_of(group: Group) -> list[str]:
    return [str(attributes(linear)["weight"]) for linear in group]


def own_groups(program: Program, chosen: Collection[str]) -> list[Group]:
    """The groups whose weights are all chosen and are read by no other linear, which would need another transform."""
    readers = weights_of(list(program.nodes(ops.linear)))
    groups = linear_groups(program.main)
    return [group for group in groups if all(x in chosen and readers.count(x) == 1 for x in weights_of(group))]


def prepare(program: Program, group: Group, stream: Stream, group_size: int, seed: int) -> tuple[Transform, Gptq]:
    hessian = _second_moments(stream.values(operands(group[0])[0]))
    parts = (part for name in weights_of(group) for part in matrix_parts(program, name))
    energy = torch.stack([part.square().sum(0) for part in parts]).sum(0)
    transform = Transform.fit(hessian, energy, _is_sparse(group), seed)
    return transform, Gptq(transform.of_hessian(hessian), group_size)


def matrix_parts(program: Program, name: str) -> Iterator[Tensor]:
    weight = program.weights[name]
    assert isinstance(weight, FloatWeight)
    rows = max(1, _PART_ELEMENTS // weight.shape[1] // TILE) * TILE
    return (part.to(statistics_device()).contiguous().float() for part in weight.tensor.split(rows))


def _is_sparse(group: Group) -> bool:
    return operands(group[0])[0].target is ops.sparsify


def _quantize_group(program: Program, group: Group, stream: Stream, bits: int, group_size: int, seed: int) -> bytes:
    transform, gptq = prepare(program, group, stream, group_size, seed)
    tensors = {"gain": transform.gain.cpu()}
    for name in weights_of(group):
        parts = [gptq.quantize(transform.of_weights(part), bits) for part in matrix_parts(program, name)]
        tensors |= QuantizedWeight.stack(parts).tensors(name)
    return safetensors.torch.save(tensors)


def _second_moments(batches: list[Tensor]) -> Tensor:
    """A weighted mean of `x.T @ x` over tokens.

    A few tokens have far larger activations than the rest, and would be fitted at their expense. So each is weighted by
    the inverse of its norm, taken with the channels partly evened out, as they will be.
    """
    spread = torch.stack([x.square().sum(0) for x in batches]).sum(0).sqrt()
    norms = [(x.square() @ (1 / (spread + 1e-20))).sqrt() for x in batches]
    floor = 0.1 * torch.cat(norms).median() + 1e-10
    total, weight = spread.new_zeros(len(spread), len(spread)), spread.new_zeros(())
    for x, norm in zip(batches, norms, strict=True):
        shares = 1 / norm.clamp(min=floor)
        add_outer_products(total, x * shares.sqrt()[:, None])
        weight += shares.sum()
    return mirrored(total).div_(weight)
