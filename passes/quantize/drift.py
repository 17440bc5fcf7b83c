"""Has each linear that writes the residual stream make up for the errors of all the rounding before it.

The float model runs beside the quantized one. Part of the gap between their streams can be predicted from the linear's
own input, and that part is added to its weights before they are rounded (Qronos, Zhang et al., 2025; QEP, Arai and
Ichikawa, 2025).
"""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor, fx

from infopt.calibration.products import product
from infopt.calibration.stream import Sequences, Stream, device_attributes
from infopt.ir import Program, ops, sublayers
from infopt.ir.program import attributes, operands

from .gptq import damped_cholesky
from .moments import token_weights
from .transform import Transform

_RIDGE = 0.05
_LARGEST_GAP = 3
"""In medians. An attention sink's gap is as outsized as its activations, and would be fitted at the others' expense."""


class Drift:
    """Make it before anything in `program` is quantized, and ask for the linears in order."""

    def __init__(self, program: Program, sequences: Sequences) -> None:
        self._program, exact = program, program.copy()
        self._exact, self._twins = (
            Stream(exact, sequences),
            dict(zip(program.main.nodes, exact.main.nodes, strict=True)),
        )
        # With routed experts, the gap is mostly that of tokens which took other experts, and no linear can mend that.
        is_routed = any(program.nodes(ops.expert_linear))
        self.writers = set() if is_routed else {each.linears[-1] for each in sublayers(program.main)}

    def aim(self, linear: fx.Node, stream: Stream) -> list[Tensor]:
        """For each batch, what one of the `writers` should give. `stream` must not have passed its input."""
        outputs = list(self._exact.values(self._twins[linear]))
        if (found := _residual(linear)) is None:
            return outputs
        residual, factor = found
        pairs = zip(outputs, self._exact.values(self._twins[residual]), stream.values(residual), strict=True)
        return [output + (exact - rounded) / factor for output, exact, rounded in pairs]

    def correction(
        self, linear: fx.Node, inputs: list[Tensor], aims: list[Tensor], transform: Transform, hessian: Tensor
    ) -> Tensor:
        """What to add to the linear's weights, in the basis of `transform`, where its inputs have that `hessian`."""
        given = device_attributes(self._program, linear)
        weight, bias = given["weight"].dense(), given["bias"].dense() if given["bias"] else 0
        gaps = _limited([aim - product(x, weight) - bias for x, aim in zip(inputs, aims, strict=True)])
        even, odd = _cross_moments(gaps, inputs, transform.of_inputs)
        return _shrunk_regression(even, odd, damped_cholesky(hessian, _RIDGE))


def _residual(linear: fx.Node) -> tuple[fx.Node, float] | None:
    """The earlier value that the linear's result is added to, and the factor on the way. A norm there gives None."""
    end, factor = linear, 1.0
    while (user := next(iter(end.users))).target is ops.scale:
        end, factor = user, factor * attributes(user)["factor"]
    earlier = [x for x in operands(user) if x < linear] if user.target is ops.add and factor else []
    return (earlier[0], factor) if earlier else None


def _limited(gaps: list[Tensor]) -> list[Tensor]:
    norms = [gap.norm(dim=1, keepdim=True) for gap in gaps]
    limit = _LARGEST_GAP * torch.cat(norms).median()
    return [gap.mul_((limit / (norm + 1e-30)).clamp(max=1)) for gap, norm in zip(gaps, norms, strict=True)]


def _cross_moments(gaps: list[Tensor], inputs: list[Tensor], turn: Callable[[Tensor], Tensor]) -> Iterator[Tensor]:
    """Of the even batches and of the odd ones: their shares of the mean `gap.T @ x`, weighted as in the Hessian."""
    weights = token_weights(inputs)
    batches = list(zip(gaps, inputs, weights, strict=True))
    for half in (batches[0::2], batches[1::2]):
        total = gaps[0].new_zeros(gaps[0].shape[1], inputs[0].shape[1])
        for gap, x, own in half:
            total += product((gap * own[:, None]).T.contiguous(), x.T.contiguous())
        yield turn(total / torch.cat(weights).sum())


def _shrunk_regression(first: Tensor, second: Tensor, cholesky: Tensor) -> Tensor:
    """Least squares, shrunk to the share of its gain on which the two halves agree. With little text, that is none."""
    fits = [torch.cholesky_solve(half.T, cholesky).T for half in (first, second)]
    gain, agreed = ((fits[0] + fits[1]) * (first + second)).sum(), 4 * (fits[0] * second).sum()
    return (fits[0] + fits[1]) * (agreed / (gain + 1e-30)).clamp(0, 1)
