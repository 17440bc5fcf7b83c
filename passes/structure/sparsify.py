"""Most of what a linear computes comes from its largest inputs, so the weights of the rest need not be read.

Inputs below a threshold become zero (TEAL, Liu et al., 2024), optionally weighed by the norm of their weights (WINA,
Chen et al., 2025), and the weights are stored an input at a time. Only generated tokens are sparse: a prompt's tokens
share each read of the weights, so they would gain nothing.
"""

import statistics
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from pydantic import Field
from torch import Tensor, fx

from infopt.calibration.context import Context, Record
from infopt.calibration.gradients import backpropagate, gradient_batches
from infopt.calibration.stream import Stream, first_tokens, statistics_device
from infopt.calibration.study import Study
from infopt.compile.pipeline.base import Choice, Limits, Pass, Stage
from infopt.errors import UsageError
from infopt.ir import FloatWeight, Program, WeightName, head, linear_groups, ops
from infopt.ir.analysis import routers
from infopt.ir.outline import Change, Role
from infopt.ir.ports import graph_input
from infopt.ir.program import attributes, operands, weight_names
from infopt.ir.residual import left_alone
from infopt.ir.weights import input_major

_SHARES = torch.tensor([0, *range(10, 96)]) / 100
"""What a group may drop. Less than a tenth would not repay the slower layout."""
_MOST = 0.95
_OFFERED = (0.2, 0.3, 0.4, 0.5, 0.6)
_ROLES: tuple[Role, ...] = ("attn", "recurrent", "mlp")
_RELU_READ = 0.6
"""A guess at the share of a ReLU MLP that is read: its first matrix, and a fifth of its second."""
_TOKENS = 4096
_SAMPLE = 2**18
"""Of a value's entries, for its quantiles."""


@dataclass(frozen=True)
class _Group:
    """Linears that read one value, and so share its thresholds."""

    linears: list[fx.Node]
    source: fx.Node
    outputs: int
    weighing: Tensor
    """An input's score is its magnitude times this."""

    @property
    def activations(self) -> int:
        return len(self.weighing) * len(self.linears)

    @property
    def weights(self) -> int:
        return len(self.weighing) * self.outputs


class Sparsify(Pass):
    """Skip the weights of small activations while generating. Prompts stay dense."""

    name = "sparsify"
    stage = Stage.SPARSIFY

    ratio: float = Field(default=0.4, ge=0, le=_MOST)
    """The share of the linears' inputs to skip. 0 skips only the zeros that a ReLU gives, and changes no result."""
    select: Literal["magnitude", "weighted"] = "magnitude"
    """magnitude skips the smallest inputs. weighted first multiplies each by the norm of its weights."""
    allocate: bool = True
    """Give the less sensitive linears more of the ratio. Otherwise each gets the same."""

    def check(self, program: Program) -> None:
        if not _candidates(program):
            raise UsageError(f"The pass '{self.name}' has nothing to do: every linear shares its weight.")
        if not self.ratio and not any(_gives_zeros(operands(group[0])[0]) for group in _candidates(program)):
            raise UsageError(f"The pass '{self.name}' has nothing to do: the model has no ReLU, so give it a ratio.")

    def caveat(self, program: Program) -> str | None:
        return left_alone(program.main, self.name, "experts")

    def foresee(self, program: Program) -> Change | None:
        """How many zeros a ReLU gives depends on the weights."""
        return Change(read=dict.fromkeys(_ROLES, 1 - self.ratio), calibrates=True) if self.ratio else None

    @classmethod
    def choices(cls, program: Program, context: Context, limits: Limits) -> list[Choice]:
        cls().check(program)
        groups, found = [cls()._group(program, linears) for linears in _candidates(program)], []
        if any(_gives_zeros(group.source) for group in groups):
            found.append(Choice(cls(ratio=0), 0, Change(read={"mlp": _RELU_READ}, calibrates=True)))
        if limits.kl:
            study = Study(program, context)
            sensitivities = cls()._sensitivities(program, groups, study)
            tokens = sum(map(len, first_tokens(study.text, _TOKENS)))
            for ratio in _OFFERED:
                shares = allocate(sensitivities, groups, ratio)
                columns = torch.bucketize(torch.tensor(shares), _SHARES)[:, None]
                kl = float(sensitivities.gather(1, columns).sum()) / (2 * tokens)
                read = 1 - statistics.fmean(shares, [group.weights for group in groups])
                found.append(Choice(cls(ratio=ratio), kl, Change(read=dict.fromkeys(_ROLES, read), calibrates=True)))
        return found

    def run(self, program: Program, context: Context) -> Record:
        groups = [self._group(program, linears) for linears in _candidates(program)]
        study = Study(program, context)
        shares = [self.ratio] * len(groups)
        if self.allocate and self.ratio:
            shares = allocate(self._sensitivities(program, groups, study), groups, self.ratio)

        # Each threshold is set on inputs that have been through the thresholds before it.
        stream, zeros = Stream(program, first_tokens(study.text, _TOKENS)), []
        for group, share in zip(context.progress.track(groups, "Setting thresholds"), shares, strict=True):
            batches = zip(stream.values(group.source), stream.positions, strict=True)
            scores = _sample(torch.cat([_later(x, positions) for x, positions in batches]).abs() * group.weighing)
            threshold = scores[int(share * len(scores))] if share else 0
            if is_sparse := bool(share) or _gives_zeros(group.source):
                _insert(program, group, threshold / group.weighing)
            zeros.append(is_sparse * float(((scores < threshold) | (scores == 0)).float().mean()))
        return {
            "activations_skipped": round(statistics.fmean(zeros, [group.activations for group in groups]), 3),
            "weights_skipped": round(statistics.fmean(zeros, [group.weights for group in groups]), 3),
            "kl": study.divergence(program),
        }

    def _sensitivities(self, program: Program, groups: list[_Group], study: Study) -> Tensor:
        return torch.tensor(
            study.remember_json((self.name, self.select), lambda: _sensitivities(program, groups, study).tolist())
        )

    def _group(self, program: Program, linears: list[fx.Node]) -> _Group:
        weights = [program.resolve(node)["weight"] for node in linears]
        weighing = torch.ones(weights[0].shape[1])
        if self.select == "weighted":
            weighing = torch.stack([weight.dense().square().sum(0) for weight in weights]).sum(0).sqrt() + 1e-20
        outputs = sum(weight.shape[0] for weight in weights)
        return _Group(linears, operands(linears[0])[0], outputs, weighing.to(statistics_device()))


def allocate(sensitivities: Tensor, groups: Sequence[_Group], ratio: float) -> list[float]:
    """Each group's share, from its sensitivity at each of `_SHARES`. All pay one price for a weight not read."""
    savings = torch.tensor([group.weights for group in groups])[:, None] * _SHARES.double()
    activations = torch.tensor([float(group.activations) for group in groups])
    low, high = -60.0, 20.0  # The price's logarithm.

    def shares(log_price: float) -> Tensor:
        return _SHARES[(sensitivities - torch.e**log_price * savings).argmin(1)]

    for _ in range(50):
        middle = (low + high) / 2
        low, high = (middle, high) if shares(middle) @ activations < ratio * activations.sum() else (low, middle)
    return shares(high).tolist()


def _candidates(program: Program) -> list[list[fx.Node]]:
    """The head stays dense, since its errors reach the predictions whole. So do routers, and shared weights."""
    exact = {head(program.main), *routers(program.main)}
    readers = Counter(name for node in program.main.nodes for name in weight_names(node))
    groups = [group for group in linear_groups(program.main) if exact.isdisjoint(group)]
    return [group for group in groups if all(readers[attributes(node)["weight"]] == 1 for node in group)]


def _gives_zeros(node: fx.Node) -> bool:
    if node.target is ops.mul:
        return any(map(_gives_zeros, operands(node)))
    return node.target is ops.activation and attributes(node)["kind"] == "relu"


def _sensitivities(program: Program, groups: list[_Group], study: Study) -> Tensor:
    """`[groups, shares]`: in proportion to the KL divergence that one group's sparsity alone would cause."""
    weighings = {group.source: group.weighing for group in groups}
    totals = dict.fromkeys(weighings, torch.zeros(len(_SHARES)))

    def add(node: fx.Node, value: Tensor, gradient: Tensor, positions: Tensor) -> None:
        value, gradient = _later(value, positions), _later(gradient, positions)
        ordered = _sample(scores := value.abs() * weighings[node])
        first_dropped_at = torch.bucketize(scores, ordered[(_SHARES[1:] * len(ordered)).long()], right=True) + 1
        changes = value.new_zeros(len(value), len(_SHARES) + 1).scatter_add_(1, first_dropped_at, value * gradient)
        totals[node] = totals[node] + changes.cumsum(1)[:, :-1].square().sum(0).cpu()

    batches = study.context.progress.track(gradient_batches(first_tokens(study.text, _TOKENS)), "Measuring sensitivity")
    backpropagate(program, batches, totals, add, study.context.seed)
    return torch.stack(list(totals.values()))


def _later(x: Tensor, positions: Tensor) -> Tensor:
    """The rows of the tokens that could have been generated, if there are any."""
    return x[positions > 0] if positions.any() else x


def _sample(scores: Tensor) -> Tensor:
    """Some whole rows' entries, in rising order."""
    return scores[:: 1 + scores.numel() // _SAMPLE].flatten().sort().values


def _insert(program: Program, group: _Group, thresholds: Tensor) -> None:
    graph, first = program.main, group.linears[0]
    name = WeightName(f"{attributes(first)['weight']}.thresholds")
    program.weights[name] = FloatWeight(thresholds.cpu())
    with graph.inserting_before(first):
        sparse = graph.call_function(
            ops.sparsify, (group.source, graph_input(graph, "generated")), {"thresholds": name}
        )
    for linear in group.linears:
        linear.replace_input_with(group.source, sparse)
    names = [str(attributes(linear)["weight"]) for linear in group.linears]
    program.weights |= input_major({name: program.weights[name] for name in names})
