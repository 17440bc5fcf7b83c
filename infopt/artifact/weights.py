"""How a weight is described in an artifact, and made again from its tensors."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from infopt.ir.weights import FloatEncoding, FloatWeight, InputMajor, QuantizedWeight, Weight


def describe_weight(weight: Weight) -> dict[str, Any]:
    """The rest of its encoding and layout follows from its tensors' types and shapes."""
    kind, layout = "float" if isinstance(weight.encoding, FloatEncoding) else "quantized", weight.layout
    within = {"sheet": layout.sheet, "start": layout.start} if isinstance(layout, InputMajor) else {}
    return {"kind": kind, "shape": weight.shape, **within}


def make_weight(name: str, description: dict[str, Any], arrays: Mapping[str, NDArray[Any]]) -> Weight:
    shape, stem = tuple(description["shape"]), description.get("sheet", name)
    if description["kind"] == "float":
        tensor = torch.from_numpy(arrays[stem])
        tensor = tensor.view(torch.bfloat16) if arrays[stem].dtype == np.uint16 else tensor
        if "sheet" not in description:
            return FloatWeight(tensor)
        layout = InputMajor(stem, description["start"], tensor.shape[1])
        return FloatWeight(layout.view(tensor, shape[0]), layout)
    codes, scales = (torch.from_numpy(arrays[f"{stem}.{part}"]) for part in ("codes", "scales"))
    if "sheet" not in description:
        return QuantizedWeight(shape, codes, scales)
    return QuantizedWeight(shape, codes, scales, InputMajor(stem, description["start"], scales.shape[1]))
