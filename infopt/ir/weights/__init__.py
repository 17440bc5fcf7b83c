"""Weights. Each has an encoding, which says what its numbers mean, and a layout, which says where they lie.

Passes change both. Backends choose kernels by them, and storage and the outline describe a weight by them.
"""

from infopt.ir.weights.encodings import Encoding, FloatEncoding, IntegerEncoding
from infopt.ir.weights.layouts import InputMajor, Layout, RowMajor, Tiled
from infopt.ir.weights.sheets import input_major
from infopt.ir.weights.weight import FloatWeight, QuantizedWeight, Weight, WeightName, raw_bytes, unstack

__all__ = [
    "Encoding",
    "FloatEncoding",
    "FloatWeight",
    "InputMajor",
    "IntegerEncoding",
    "Layout",
    "QuantizedWeight",
    "RowMajor",
    "Tiled",
    "Weight",
    "WeightName",
    "input_major",
    "raw_bytes",
    "unstack",
]
