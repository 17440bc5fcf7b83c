"""Builds a model from the weights of a quantized source, one at a time. Each goes to disk as it is read."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from infopt.capture.encoded import Encoded
from infopt.capture.sources.checkpoint import require_whole
from infopt.errors import UsageError
from infopt.ir import FloatWeight, QuantizedWeight, Weight
from infopt.ir.weights.packing import BLOCK, PLANES, TILE
from infopt.ir.weights.spilling import spilled, spilled_half

_LARGEST_GROUP = 256


def integer_weight(levels: Tensor, bits: int, scales: Tensor, offsets: Tensor | None = None) -> Weight:
    """`levels * scales + offsets`, as integers if an encoding can hold them, and otherwise in float32.

    `levels` are int8 `[outputs, inputs]` in the signed range of `bits`. The others are float32 `[outputs, groups]`.
    """
    inputs, groups = levels.shape[1], scales.shape[1]
    size, factors = math.gcd(inputs // groups, _LARGEST_GROUP), [x for x in (scales, offsets) if x is not None]
    if 2 * size < BLOCK or inputs % BLOCK or not all(map(_fits_float16, factors)):
        values = levels.unflatten(1, (groups, -1)) * scales[..., None]
        return FloatWeight((values if offsets is None else values + offsets[..., None]).flatten(1))
    scales, *rest = (each.repeat_interleave(inputs // groups // size, 1) for each in factors)
    return QuantizedWeight.from_levels(levels, scales, min(x for x in PLANES if x >= bits), size, *rest)


def _fits_float16(values: Tensor) -> bool:
    return bool((values.half() - values).norm() <= 2**-10 * values.norm())


def stacked(parts: Sequence[Weight]) -> Weight:
    """Matrices joined along their outputs. They stay integers if all have one encoding and whole tiles."""
    if len(parts) == 1:
        return parts[0]
    quantized = [part for part in parts if isinstance(part, QuantizedWeight)]
    is_uniform = len(quantized) == len(parts) and len({part.encoding for part in parts}) == 1
    if is_uniform and not any(part.shape[0] % TILE for part in parts[:-1]):
        return QuantizedWeight.stack(quantized)
    return FloatWeight(torch.cat([part.tensor if isinstance(part, FloatWeight) else part.dense() for part in parts]))


def assemble(model: Any, weights: Iterable[tuple[str, Weight]], source: str) -> None:
    """Give a weightless model its `weights`, by name. A stack of experts may come as one tall matrix."""
    stand_ins, made = model.state_dict(keep_vars=True), dict[int, Tensor]()
    for name, weight in weights:
        is_transposed = getattr(model.get_submodule(name.rpartition(".")[0]), "is_transposed", False)
        made[id(stand_ins[name])] = _tensor(weight, stand_ins[name].shape, is_transposed, f"{name} of {source}")
    require_whole(source, [name for name, x in model.named_parameters() if id(x) not in made])
    for name, stand_in in stand_ins.items():  # A tied weight has several names.
        owner, _, own = name.rpartition(".")
        if (tensor := made.get(id(stand_in))) is not None:
            setattr(model.get_submodule(owner), own, tensor if isinstance(stand_in, nn.Parameter) else tensor.data)


def _tensor(weight: Weight, shape: torch.Size, is_transposed: bool, what: str) -> nn.Parameter:
    if isinstance(weight, FloatWeight) and weight.shape == shape:
        return nn.Parameter(weight.tensor, requires_grad=False)
    is_transposed &= len(shape) == 3
    natural = (shape[0], shape[2], shape[1]) if is_transposed else tuple(shape)
    if weight.shape != (math.prod(natural[:-1]), natural[-1]):
        raise UsageError(f"The weight {what} is {list(weight.shape)}, and its model needs {list(shape)}.")
    if isinstance(weight, QuantizedWeight) and (len(shape) == 2 or natural[1] % TILE == 0):
        return Encoded(spilled(weight), natural, is_transposed).parameter()
    tensor = (weight.tensor if isinstance(weight, FloatWeight) else spilled_half(weight.dense())).view(natural)
    return nn.Parameter(tensor.mT if is_transposed else tensor, requires_grad=False)
