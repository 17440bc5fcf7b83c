"""The intermediate representation: torch.fx graphs over a closed op set, and the weights that they name."""

from infopt.ir import ops
from infopt.ir.analysis import Sublayer, head, linear_groups, sublayers
from infopt.ir.program import Program
from infopt.ir.verify import verify, widths
from infopt.ir.weights import FloatWeight, QuantizedWeight, Weight, WeightName
from infopt.runtime.signature import MAIN

__all__ = [
    "MAIN",
    "FloatWeight",
    "Program",
    "QuantizedWeight",
    "Sublayer",
    "Weight",
    "WeightName",
    "head",
    "linear_groups",
    "ops",
    "sublayers",
    "verify",
    "widths",
]
