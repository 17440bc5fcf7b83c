"""Takes sublayers, heads and neurons out of a graph and its weights."""

from collections.abc import Iterable

import torch
from torch import Tensor, fx

from infopt.errors import NumericalError, UsageError
from infopt.ir import FloatWeight, Program, Sublayer, WeightName, ops
from infopt.ir.program import attributes, operands, weight_names
from infopt.ir.weights.spilling import spilled


def remove_sublayers(graph: fx.Graph, removed: Iterable[Sublayer]) -> dict[fx.Node, fx.Node]:
    """Returns each value that took the place of sums, with the last of those. Dead nodes are left to be pruned."""
    replaced = {}
    for sublayer in sorted(removed, key=lambda each: each.nodes[-1]):
        end = sublayer.nodes[-1]
        (join,) = end.users  # Where parallel branches shared a sum, the first to go took it along.
        (rest,) = (operand for operand in operands(join) if operand is not end)
        join.replace_all_uses_with(rest)
        graph.erase_node(join)
        replaced[rest] = join
    return replaced


def inner_value(sublayer: Sublayer) -> fx.Node:
    """The heads' results, or the neurons' activations."""
    return operands(sublayer.linears[-1])[0]


def sources(node: fx.Node) -> list[fx.Node]:
    """The linears that make a value's columns, and the nodes between, each once."""
    if node.target is ops.linear:
        return [node]
    if not ops.spec_of(node).is_by_column:
        raise UsageError(f"This model cannot be pruned: '{node.name}' mixes its heads or neurons.")
    earlier = (found for x in operands(node) if x.op != "placeholder" for found in sources(x))
    return list(dict.fromkeys([*earlier, node]))


def require_cuttable(value: fx.Node) -> None:
    """Refuse unless columns can be taken out of `value` with no other value losing any."""
    own = sources(value)
    for node in own:
        if len(node.users) > 1 and not set(own).issuperset(node.users):
            raise UsageError(f"This model cannot be pruned: '{node.name}' is shared, as keys may be between layers.")


def keep_outputs(program: Program, value: fx.Node, kept: Tensor, parts: int) -> None:
    """Of the equal `parts` that the columns of `value` come in, compute only these."""
    for node in sources(value):  # The first is a linear.
        if node.target is ops.linear:
            energies = stored(program, node, "weight").float().square().sum(1)
            columns = _columns(kept, len(energies) // parts)
            factors = {"weight": 1.0, "bias": 1.0}
        elif node.target is ops.norm and attributes(node)["size"] == len(energies):
            # A norm across all heads now divides by the spread of those that are left, so its gain makes up for that.
            node.update_kwarg("size", len(columns))
            factors = {"weight": float(energies[columns].mean() / (energies.mean() + 1e-30)) ** 0.5, "bias": 1.0}
        else:
            continue
        for slot, factor in factors.items():
            if attributes(node)[slot]:
                store(program, node, slot, stored(program, node, slot)[columns] * factor)


def keep_inputs(program: Program, linear: fx.Node, kept: Tensor, size: int) -> None:
    """Read only these runs of `size` columns."""
    store(program, linear, "weight", stored(program, linear, "weight")[:, _columns(kept, size)])


def _columns(parts: Tensor, size: int) -> Tensor:
    return (parts[:, None] * size + torch.arange(size)).flatten()


def stored(program: Program, node: fx.Node, slot: str) -> Tensor:
    weight = program.weights[attributes(node)[slot]]
    assert isinstance(weight, FloatWeight)
    return weight.tensor


def store(program: Program, node: fx.Node, slot: str, tensor: Tensor) -> None:
    """Replace or add a weight of `node` alone. A matrix keeps its type, since a wider one would be slower to read."""
    name = attributes(node)[slot]
    tensor = tensor.cpu().to(stored(program, node, slot).dtype if tensor.ndim == 2 else torch.float32)
    if not tensor.isfinite().all():
        raise NumericalError(f"The new {slot} of '{node.name}' is not finite. Try other calibration data.")
    if not name or any(name in weight_names(other) for other in program.main.nodes if other is not node):
        name = f"{attributes(node).get('weight') or node.name}.{node.name}.{slot}"
        node.update_kwarg(slot, WeightName(name))
    program.weights[str(name)] = spilled(FloatWeight(tensor.contiguous()))
