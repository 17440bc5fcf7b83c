"""How a weight is described in an artifact, and made again from its tensors."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from infopt.ir import FloatWeight, QuantizedWeight, Weight
from infopt.ir.input_major import InputMajor, InputMajorFloat, InputMajorQuantized, Place


def describe_weight(weight: Weight) -> dict[str, Any]:
    place = vars(weight.place) if isinstance(weight, InputMajor) else {}
    return {"kind": "float" if isinstance(weight, FloatWeight) else "quantized", "shape": weight.shape, **place}


def make_weight(name: str, description: dict[str, Any], arrays: Mapping[str, NDArray[Any]]) -> Weight:
    shape, name = tuple(description["shape"]), description.get("sheet", name)
    place = Place(name, description["start"]) if "sheet" in description else None
    if description["kind"] == "float":
        tensor = torch.from_numpy(arrays[name])
        tensor = tensor.view(torch.bfloat16) if arrays[name].dtype == np.uint16 else tensor
        return InputMajorFloat.within(tensor, place, shape[0]) if place else FloatWeight(tensor)
    codes, scales = (torch.from_numpy(arrays[f"{name}.{part}"]) for part in ("codes", "scales"))
    return InputMajorQuantized(shape, codes, scales, place) if place else QuantizedWeight(shape, codes, scales)
