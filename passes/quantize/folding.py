"""Moves each gain into the norm or the quantized linear that makes its input, where it costs nothing at run time."""

from dataclasses import replace

from torch import Tensor, fx
from torch.nn import functional

from infopt.ir import FloatWeight, Program, QuantizedWeight, WeightName, ops
from infopt.ir.program import attributes, operands, weight_names
from infopt.ir.weights.packing import TILE
from infopt.ir.weights.spilling import spilled_tensor


def fold_gains(program: Program) -> None:
    for node in program.nodes(ops.gain):
        (source,) = operands(node)
        if _absorb(program, source, program.resolve(node)["weight"].dense()):
            node.replace_all_uses_with(source)
            node.graph.erase_node(node)


def _absorb(program: Program, node: fx.Node, gain: Tensor) -> bool:
    """Make `node` give its result times `gain`, or change nothing and decline."""
    given = attributes(node)
    if len(node.users) > 1:
        return False
    match node.target:
        case ops.mul if len(node.all_input_nodes) == 2:
            return any(_absorb(program, factor, gain) for factor in operands(node))
        # Otherwise several gains would meet in one value, or the values are also the keys.
        case ops.attention if given["heads"] == given["kv_heads"] and len(node.all_input_nodes) == 4:
            return _absorb(program, operands(node)[2], gain)
        case ops.norm if given["size"] == len(gain):
            _scale_vector(program, node, "weight", gain)
        case ops.linear if scaled := _scale_outputs(program, node, gain):
            program.weights[given["weight"]] = scaled
            if made := program.provenance.get(given["weight"]):
                total = gain if made.output_gain is None else gain * made.output_gain
                program.provenance[given["weight"]] = replace(made, output_gain=total)
        case _:
            return False
    if given["bias"]:
        _scale_vector(program, node, "bias", gain)
    return True


def _scale_vector(program: Program, node: fx.Node, slot: str, gain: Tensor) -> None:
    """Under a new name, since other nodes may read the old one."""
    old, name = attributes(node)[slot], WeightName(f"{node.name}.{slot}.scaled")
    program.weights[name] = FloatWeight(gain * program.weights[old].dense() if old else gain)
    node.update_kwarg(slot, name)


def _scale_outputs(program: Program, linear: fx.Node, gain: Tensor) -> QuantizedWeight | None:
    """None if the weight is float or shared, or if float16 cannot hold its new scales."""
    name = attributes(linear)["weight"]
    weight = program.weights[name]
    readers = sum(name in weight_names(node) for node in program.nodes(ops.linear, ops.two_stage_linear, ops.embedding))
    if not isinstance(weight, QuantizedWeight) or readers > 1:
        return None
    exact = weight.scales.float() * functional.pad(gain, (0, -len(gain) % TILE)).view(-1, 1, TILE)
    is_held = ((exact.half() - exact).norm(dim=1) <= 2**-10 * exact.norm(dim=1)).all()
    return replace(weight, scales=spilled_tensor(exact.half())) if is_held else None
