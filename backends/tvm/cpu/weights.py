"""How the kernels read each weight."""

from infopt.ir import FloatWeight, Weight
from infopt.ir.input_major import InputMajorFloat, InputMajorQuantized

from .kernels.formats import Floats, FloatSheet, Packed, PackedSheet


def format_of(weight: Weight) -> Floats | Packed:
    match weight:
        case InputMajorFloat():
            return FloatSheet((weight.columns, weight.shape[1]), weight.dtype)
        case InputMajorQuantized():
            return PackedSheet((weight.columns, weight.shape[1]), weight.bits, weight.group_size)
        case FloatWeight():
            return Floats(weight.shape, weight.dtype)
    return Packed(weight.shape, weight.bits, weight.group_size)
