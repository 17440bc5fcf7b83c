"""Quantizes group after group, each on the inputs that the groups already quantized give it.

Each group's result is cached under all that came before it, so an interrupted compile resumes where it stopped.
"""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from functools import partial

import safetensors.torch
import torch
from torch import Tensor, fx

from infopt.calibration.context import Context
from infopt.calibration.stream import Stream, statistics_device
from infopt.calibration.study import Study
from infopt.ir import FloatWeight, Program, QuantizedWeight, WeightName, head, linear_groups, ops
from infopt.ir.program import attributes, operands
from infopt.ir.weights import IntegerEncoding
from infopt.ir.weights.packing import TILE
from infopt.ir.weights.spilling import spilled

from .experts import insert_own_transforms, quantize_stack
from .folding import fold_gains
from .gptq import Gptq
from .moments import Hessian, second_moments
from .transform import Transform

Group = list[fx.Node]
"""Linears that read one value, or a stack of experts by itself."""

_PART_ELEMENTS = 2**23
"""A large matrix is widened and rounded this much at a time."""
_SCREEN = ".screen"


def quantize_calibrated(
    program: Program, bits: Mapping[str, int], group_size: int, context: Context, screen: IntegerEncoding | None = None
) -> None:
    """Quantize the weights in `bits` that one group of the main graph's linears reads. Others are left as they are.

    With a `screen`, the head is rounded to that encoding too, and becomes two-stage.
    """
    stream, study = Stream(program, context.calibration), Study(program, context)
    topic: list[object] = ["quantize", group_size]
    for group in context.progress.track(own_groups(program, bits), "Quantizing"):
        names = weights_of(group)
        encodings = dict.fromkeys(names, IntegerEncoding(bits[names[0]], group_size))
        if screen and group == [head(program.main)]:
            encodings[names[0] + _SCREEN] = screen
        topic += encodings.items()
        work = partial(_quantize_group, program, group, stream, encodings, context.seed)
        stored = safetensors.torch.load(study.remember(topic, work))
        transform = Transform(stored["gain"], _is_sparse(group))
        if transform.gain.ndim == 2:
            insert_own_transforms(program, group[0], transform.gain)
        else:
            transform.insert_before(group, gain := WeightName(f"{names[0]}.gain"))
            program.weights[gain] = FloatWeight(transform.gain)
        for name in encodings:
            outputs, inputs = program.weights[name.removesuffix(_SCREEN)].shape
            codes, scales = stored[f"{name}.codes"], stored[f"{name}.scales"]
            program.weights[name] = spilled(QuantizedWeight((outputs, inputs), codes, scales))
        for name in program.provenance.keys() & names:
            made = program.provenance[name]
            program.provenance[name] = replace(made, input_gain=transform.gain, hadamard_size=transform.size)
        for lookup in program.nodes(ops.embedding):
            if attributes(lookup)["table"] in names:
                transform.undo_after(lookup, gain)
        if (name := names[0] + _SCREEN) in encodings:
            _make_two_stage(group[0], WeightName(name))
    fold_gains(program)


def weights_of(group: Group) -> list[str]:
    return [str(attributes(linear)["weight"]) for linear in group]


def matrix_groups(graph: fx.Graph) -> list[Group]:
    """In the order of their first nodes."""
    stacks = [[node] for node in graph.find_nodes(op="call_function", target=ops.expert_linear)]
    return sorted([*linear_groups(graph), *stacks], key=lambda group: group[0])


def own_groups(program: Program, chosen: Collection[str]) -> list[Group]:
    """The groups whose weights are all chosen and are read by no other linear, which would need another transform."""
    readers = weights_of(list(program.nodes(ops.linear, ops.expert_linear)))
    groups = matrix_groups(program.main)
    return [group for group in groups if all(x in chosen and readers.count(x) == 1 for x in weights_of(group))]


def prepare(program: Program, group: Group, stream: Stream, seed: int) -> tuple[Transform, Hessian]:
    """The group's transform, and the second moments of its inputs after that.

    Experts that each have an input of their own are taken as one, with one choice of each token.
    """
    inputs = program.resolve(group[0])["weight"].shape[1]
    hessian = second_moments([x[:, :inputs] for x in stream.values(operands(group[0])[0])])
    parts = (part for name in weights_of(group) for part in matrix_parts(program, name))
    energy = torch.stack([part.square().sum(0) for part in parts]).sum(0)
    transform = Transform.fit(hessian, energy, _is_sparse(group), seed)
    return transform, transform.of_hessian(hessian)


def matrix_parts(program: Program, name: str) -> Iterator[Tensor]:
    weight = program.weights[name]
    assert isinstance(weight, FloatWeight)
    rows = max(1, _PART_ELEMENTS // weight.shape[1] // TILE) * TILE
    return (part.to(statistics_device()).contiguous().float() for part in weight.tensor.split(rows))


def _is_sparse(group: Group) -> bool:
    return operands(group[0])[0].target is ops.sparsify


def _make_two_stage(linear: fx.Node, screen: WeightName) -> None:
    graph, given = linear.graph, {"weight": attributes(linear)["weight"], "screen": screen}
    with graph.inserting_before(linear):
        linear.replace_all_uses_with(graph.call_function(ops.two_stage_linear, linear.args, given))
    graph.erase_node(linear)


def _quantize_group(
    program: Program, group: Group, stream: Stream, encodings: Mapping[str, IntegerEncoding], seed: int
) -> bytes:
    """The group's gain and the tensors of each weight in `encodings`, as safetensors."""
    if group[0].target is ops.expert_linear:
        ((name, form),) = encodings.items()
        gain, stack = quantize_stack(program, group[0], stream, form.bits, form.group_size, seed)
        return safetensors.torch.save({"gain": gain.cpu(), **stack.tensors(name)})
    transform, hessian = prepare(program, group, stream, seed)
    tensors = {"gain": transform.gain.cpu()}
    by_size = {size: Gptq(hessian, size) for size in {form.group_size for form in encodings.values()}}
    for name, form in encodings.items():
        parts = map(transform.of_weights, matrix_parts(program, name.removesuffix(_SCREEN)))
        rounded = [by_size[form.group_size].quantize(part, form.bits) for part in parts]
        tensors |= QuantizedWeight.stack(rounded).tensors(name)
    return safetensors.torch.save(tensors)
