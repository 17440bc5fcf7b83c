"""How the kernels read each weight."""

from infopt.ir.weights import FloatEncoding, InputMajor, Weight
from infopt.ir.weights.layouts import ByteRows

from .kernels.formats import Bytes, Floats, FloatSheet, Packed, PackedSheet


def format_of(weight: Weight) -> Floats | Packed | Bytes:
    encoding, layout, shape = weight.encoding, weight.layout, weight.shape
    if isinstance(layout, ByteRows):
        return Bytes(shape)
    if isinstance(layout, InputMajor):
        shape = (layout.columns, shape[1])
        if isinstance(encoding, FloatEncoding):
            return FloatSheet(shape, encoding.dtype)
        return PackedSheet(shape, encoding)
    return Floats(shape, encoding.dtype) if isinstance(encoding, FloatEncoding) else Packed(shape, encoding)
