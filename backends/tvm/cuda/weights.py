"""The weights as a GPU reads them best: the linears of a group joined, and each bit plane in rows of whole words."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from infopt.ir import FloatWeight, Program, QuantizedWeight, ops
from infopt.ir.program import attributes, weight_names
from infopt.ir.weights import InputMajor
from infopt.ir.weights.packing import PLANES, STRIP
from infopt.runtime.executor import MAX_STEP_TOKENS


@dataclass(frozen=True)
class Matrix:
    """Its tensors are the floats, or else the bit planes and then the scales."""

    tensors: tuple[str, ...]
    outputs: int
    inputs: int
    is_input_major: bool
    """Then its tensors are transposed, with `outputs` padded to whole strips."""
    bits: int = 0
    group_size: int = 0


class DeviceWeights:
    def __init__(self, program: Program) -> None:
        self._program = program
        self.tensors: dict[str, Tensor] = {}
        self.matrices: dict[tuple[str, ...], Matrix] = {}
        """By the names of the weights that each joins. Vectors are float32 tensors under their own names."""
        for node in program.nodes(*ops.CANONICAL, *ops.FUSED):
            given = attributes(node)
            joined = given.get("weights") or [x for x in weight_names(node) if len(program.weights[x].shape) == 2]
            if joined and tuple(joined) not in self.matrices:
                self.matrices[tuple(joined)] = self._matrix(joined)
            if node.target is ops.rotary:
                self._add_waves(given["frequencies"], given["amplitude"])
            else:
                self.tensors |= {str(x): program.weights[x].dense() for x in weight_names(node) if x not in joined}

    def _matrix(self, names: Sequence[str]) -> Matrix:
        name, parts = "+".join(names), [self._program.weights[each] for each in names]
        first, is_input_major = parts[0], isinstance(parts[0].layout, InputMajor)
        outputs = sum(part.shape[0] for part in parts)
        spare = -outputs % STRIP if is_input_major else 0

        def joined(rows: list[Tensor]) -> Tensor:
            return functional.pad(torch.cat(rows).T, (0, spare)).contiguous() if is_input_major else torch.cat(rows)

        if isinstance(first, FloatWeight):
            self.tensors[name] = joined([part.tensor for part in parts if isinstance(part, FloatWeight)])
            return Matrix((name,), outputs + spare, first.shape[1], is_input_major)
        quantized = [part for part in parts if isinstance(part, QuantizedWeight)]
        codes, own = joined([part.group_codes().flatten(1) for part in quantized]), {}
        for number, size in enumerate(PLANES[first.bits]):
            own[f"{name}.plane{number}"], codes = _words(codes & (2**size - 1), size), codes >> size
        own[f"{name}.scales"] = joined([part.group_scales().half() for part in quantized])
        self.tensors |= own
        return Matrix(tuple(own), outputs + spare, first.shape[1], is_input_major, first.bits, first.group_size)

    def _add_waves(self, frequencies: str, amplitude: float) -> None:
        """`[positions, cosine and sine, pairs]`. The GPU's fast sine is too coarse for large angles."""
        if (name := waves_name(frequencies, amplitude)) not in self.tensors:
            positions = torch.arange(self._program.max_context + MAX_STEP_TOKENS)
            angles = positions[:, None].float() * self._program.weights[frequencies].dense()
            self.tensors[name] = amplitude * torch.stack([angles.cos(), angles.sin()], 1)


def waves_name(frequencies: str, amplitude: float) -> str:
    return f"{frequencies}.waves.{amplitude}"


def _words(fields: Tensor, size: int) -> Tensor:
    """Pack fields of `size` bits along each row, least significant first."""
    shifts = torch.arange(0, 8, size, dtype=torch.uint8)
    return (fields.unflatten(1, (-1, len(shifts))) << shifts).sum(-1, dtype=torch.uint8).view(torch.uint32)
