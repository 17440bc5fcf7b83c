"""Many attention heads can go with little loss (Michel et al., 2019), and with each go its rows and columns of weights.

The query heads that share a key-value head form a group. A layer keeps some of its groups and equally many heads of
each, so it is still plain grouped-query attention. A group that goes takes its cache with it.
"""

import itertools

import torch
from torch import Tensor, fx

from infopt.calibration.context import Record
from infopt.errors import UsageError
from infopt.ir import Program, Sublayer, ops
from infopt.ir.program import attributes, operands

from .pruning.narrowing import Narrowing
from .pruning.surgery import inner_value, keep_outputs, store, stored


class PruneHeads(Narrowing):
    """Remove the attention heads that matter least. Every layer keeps one or more."""

    name = "prune-heads"
    rank = -2
    kind, parts = "attn", "query heads"

    def count(self, program: Program, sublayer: Sublayer) -> int:
        return attributes(_attention(sublayer))["heads"]

    def ways(self, sublayer: Sublayer, harms: Tensor) -> list[Tensor]:
        groups = attributes(_attention(sublayer))["kv_heads"]
        ranked, heads = harms.view(groups, -1).sort(dim=1, descending=True, stable=True)
        heads = heads + torch.arange(groups)[:, None] * heads.shape[1]
        found = []
        for kept_groups, each in itertools.product(range(1, groups + 1), range(1, heads.shape[1] + 1)):
            best = ranked[:, :each].sum(1).topk(kept_groups).indices
            found.append(heads[best, :each].flatten().sort().values)
        return found

    def made_by(self, sublayer: Sublayer) -> list[fx.Node]:
        if (node := _attention(sublayer)) is not inner_value(sublayer):
            raise UsageError(
                f"This model's heads cannot be pruned: in {sublayer.name} their results go through "
                f"'{inner_value(sublayer).name}' before the output projection, as with gated or latent attention."
            )
        return operands(node)[:3]

    def cut(self, program: Program, sublayer: Sublayer, kept: Tensor) -> None:
        node = _attention(sublayer)
        heads, groups = (attributes(node)[name] for name in ("heads", "kv_heads"))
        kept_groups = (kept // (heads // groups)).unique()
        query, key, value = self.made_by(sublayer)
        keep_outputs(program, query, kept, heads)
        for shared in (key, value):
            keep_outputs(program, shared, kept_groups, groups)
        node.kwargs = {**node.kwargs, "heads": len(kept), "kv_heads": len(kept_groups)}
        if slopes := attributes(node).get("slopes"):
            node.update_kwarg("slopes", tuple(slopes[head] for head in kept))
        for slot in filter(attributes(node).get, ("sinks", "bias")):
            store(program, node, slot, stored(program, node, slot)[kept])

    def shapes(self, program: Program, targets: list[Sublayer]) -> Record:
        return {name: [attributes(_attention(each))[name] for each in targets] for name in ("heads", "kv_heads")}


def _attention(sublayer: Sublayer) -> fx.Node:
    return next(node for node in sublayer.nodes if node.target in ops.ATTENTIONS)
