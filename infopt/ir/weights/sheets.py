"""Moves the matrices of a group into one input-major sheet."""

import itertools
from collections.abc import Mapping
from typing import Any

from infopt.ir.weights.layouts import InputMajor
from infopt.ir.weights.packing import STRIP, pack_strips, round_up
from infopt.ir.weights.spilling import spilled_tensor
from infopt.ir.weights.weight import FloatWeight, QuantizedWeight, Weight


def input_major(group: Mapping[str, Any]) -> dict[str, Weight]:
    """The same weights, which have one encoding and one number of inputs, in one sheet."""
    weights = list(group.values())
    *starts, columns = itertools.accumulate((round_up(weight.shape[0], STRIP) for weight in weights), initial=0)
    layouts = {name: InputMajor("+".join(group), start, columns) for name, start in zip(group, starts, strict=True)}
    if isinstance(weights[0], FloatWeight):
        sheet = spilled_tensor(InputMajor.join([weight.tensor for weight in weights]))
        return {name: FloatWeight(own.view(sheet, group[name].shape[0]), own) for name, own in layouts.items()}
    codes = pack_strips(InputMajor.join([weight.group_codes().flatten(1) for weight in weights]), weights[0].bits)
    scales = InputMajor.join([weight.group_scales().half() for weight in weights])
    codes, scales = spilled_tensor(codes), spilled_tensor(scales)
    return {name: QuantizedWeight(group[name].shape, codes, scales, own) for name, own in layouts.items()}
