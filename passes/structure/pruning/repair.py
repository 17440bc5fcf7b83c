"""Fits the end of each remaining sublayer, in order, so that the residual stream is what it was before pruning.

That is one ridge regression a sublayer, as in ZipLM (Kurtic et al., 2023) and ReplaceMe (Shopkhoev et al., 2025). Since
the target is the stream rather than the sublayer's own output, each also undoes what it can of the errors before it.
"""

from collections.abc import Mapping
from functools import partial

import safetensors.torch
import torch
from torch import Tensor, fx

from infopt.calibration.stream import Stream, device_attributes
from infopt.calibration.study import Study
from infopt.ir import Program, ops, sublayers
from infopt.ir.program import attributes, operands

from .regression import fit_columns, fit_matrix
from .surgery import store


def counterparts(program: Program, copy: Program) -> dict[fx.Node, fx.Node]:
    return dict(zip(program.main.nodes, copy.main.nodes, strict=True))


def repair(program: Program, before: Program, goals: Mapping[fx.Node, fx.Node], study: Study, cut: object) -> None:
    """`goals` has for each node the node of `before` whose value it should have. `cut` says what was removed."""
    fitter = _Fitter(program, Stream(program, study.text), Stream(before, study.text), goals)
    dense = [each for each in sublayers(program.main) if each.kind != "experts"]  # The next one makes up for those.
    for sublayer in study.context.progress.track(dense, "Repairing"):
        for node in sublayer.nodes:
            if node >= sublayer.linears[-1] and node.target in (ops.linear, ops.norm):
                fitted = study.remember(("repair", cut, node.name), partial(fitter.fit, node))
                for slot, tensor in safetensors.torch.load(fitted).items():
                    store(program, node, slot, tensor)


class _Fitter:
    def __init__(self, program: Program, ours: Stream, theirs: Stream, goals: Mapping[fx.Node, fx.Node]) -> None:
        self._program, self._ours, self._theirs, self._goals = program, ours, theirs, goals

    def fit(self, node: fx.Node) -> bytes:
        """The new weight and bias of a sublayer's last linear or of a norm after it; none if it has no error."""
        assert callable(node.target)
        inputs, given = self._ours.values(operands(node)[0]), device_attributes(self._program, node)
        targets, shares = self._targets(node)
        errors = [target - node.target(x, **given) for x, target in zip(inputs, targets, strict=True)]
        if all(error.norm() <= 1e-5 * target.norm() for error, target in zip(errors, targets, strict=True)):
            return safetensors.torch.save({})
        if node.target is ops.linear:
            change, shift = fit_matrix(inputs, errors, shares)
        else:
            plain = [node.target(x, **given | {"weight": None, "bias": None}) for x in inputs]
            change, shift = fit_columns(plain, errors, shares)
        weight, bias = (given[slot].dense() if given[slot] else unit for slot, unit in (("weight", 1), ("bias", 0)))
        dtype = self._program.resolve(node)["weight"].tensor.dtype if node.target is ops.linear else torch.float32
        return safetensors.torch.save({"weight": (weight + change).to(dtype).contiguous(), "bias": bias + shift})

    def _targets(self, node: fx.Node) -> tuple[list[Tensor], list[Tensor]]:
        """What `node` should give, and how much each token counts: as in the next norm, less if its values are large.

        Where a norm or a parallel branch still lies between `node` and the stream, it aims at its own old result.
        """
        goal, factor, others = node, 1.0, []
        while len(goal.users) == 1 and (user := next(iter(goal.users))).target in (ops.scale, ops.add):
            others += [x for x in operands(user) if x is not goal]
            goal, factor = user, factor * attributes(user).get("factor", 1)
        if any(other > node for other in others):
            goal, factor, others = node, 1.0, []
        totals, addends = self._theirs.values(self._goals[goal]), map(self._ours.values, others)
        targets = [(total - sum(rest)) / factor for total, *rest in zip(totals, *addends, strict=True)]
        energies = [total.square().mean(1) for total in totals]
        floor = 0.1 * torch.cat(energies).median() + 1e-20
        return targets, [1 / energy.clamp(min=floor) for energy in energies]
