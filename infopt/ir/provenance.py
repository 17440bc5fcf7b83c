"""How each linear's weight was made from a matrix of the source, so that an adapter can be given the same changes."""

from dataclasses import dataclass

from torch import Tensor

from infopt.ir.ops import hadamard


@dataclass(frozen=True, eq=False)
class Provenance:
    """Before rounding, the weight is `output_gain[:, None] * hadamard(matrix[rows] / input_gain)`."""

    parameter: str
    """The matrix's name in the source."""
    outputs: int
    """Of the whole matrix."""
    rows: Tensor | None = None
    input_gain: Tensor | None = None
    hadamard_size: int = 1
    output_gain: Tensor | None = None

    def of_factors(self, down: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
        """If `up @ down` is added to the matrix, the product of the two that it returns is added to the weight."""
        if self.rows is not None:
            up = up[self.rows]
        if self.output_gain is not None:
            up = self.output_gain[:, None] * up
        if self.input_gain is not None:
            down = hadamard(down / self.input_gain, size=self.hadamard_size)
        return down, up
