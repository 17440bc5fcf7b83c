"""The intermediate representation: torch.fx graphs over a closed op set, and the weights that they name."""

from typing import TYPE_CHECKING

from infopt.support.lazy import lazy_names

if TYPE_CHECKING:
    from infopt.ir import ops
    from infopt.ir.analysis import head, linear_groups
    from infopt.ir.program import Program
    from infopt.ir.residual import Sublayer, sublayers
    from infopt.ir.signature import MAIN
    from infopt.ir.verifier import verify, widths
    from infopt.ir.weights import FloatWeight, QuantizedWeight, Weight, WeightName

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

__getattr__ = lazy_names(
    __name__,
    {
        **dict.fromkeys(["head", "linear_groups"], "analysis"),
        **dict.fromkeys(["Sublayer", "sublayers"], "residual"),
        **dict.fromkeys(["FloatWeight", "QuantizedWeight", "Weight", "WeightName"], "weights"),
        **dict.fromkeys(["verify", "widths"], "verifier"),
        "MAIN": "signature",
        "Program": "program",
        "ops": "ops",
    },
)
