"""Finds the sublayers, which are the branches of the residual stream, from dataflow alone."""

from dataclasses import dataclass, replace
from typing import Literal

from torch import fx

from infopt.ir import ops
from infopt.ir.analysis import ancestors, routers

Kind = Literal["attn", "recurrent", "mlp", "experts"]

_MATRICES = (ops.linear, ops.expert_linear)


@dataclass(frozen=True)
class Sublayer:
    """One branch that reads the residual stream and is added back to it."""

    layer: int
    kind: Kind
    source: fx.Node
    """The value of the residual stream that the branch reads."""
    nodes: tuple[fx.Node, ...]
    """The branch in order, its norms included. Parallel attention and MLP branches may share the first norm."""
    join: fx.Node
    """The sum that takes the branch's last node. Replacing it by its other operand removes the sublayer."""

    @property
    def name(self) -> str:
        return f"{self.layer}.{self.kind}"

    @property
    def linears(self) -> tuple[fx.Node, ...]:
        """The projections that read the stream, then the one that writes it. Routed experts are not among them."""
        return tuple(node for node in self.nodes if node.target is ops.linear)

    @property
    def matrices(self) -> tuple[fx.Node, ...]:
        """Its linears and its stacks of experts, but for routers."""
        apart = routers(self.join.graph) if self.kind == "experts" else set()
        return tuple(node for node in self.nodes if node.target in _MATRICES and node not in apart)

    @property
    def mixes_tokens(self) -> bool:
        return self.kind in ("attn", "recurrent")

    @property
    def own_nodes(self) -> list[fx.Node]:
        """Those that nothing needs once the sublayer is gone."""
        own = {self.nodes[-1]}
        for node in reversed(self.nodes):
            if own.issuperset(node.users):
                own.add(node)
        return sorted(own)


def sublayers(graph: fx.Graph) -> list[Sublayer]:
    """The branches of a graph that has not been fused, in order.

    A branch ends in a linear or a mix of experts, perhaps followed by a norm or a scale, that feeds a sum. Walking back
    from there, the stream is the latest value that also reaches that sum without passing through any linear. Shared
    experts belong to the branch of the routed ones.
    """
    found: list[Sublayer] = []
    for op in (ops.mix, ops.linear):
        taken = {node for each in found for node in each.nodes}
        lasts = (node for node in graph.find_nodes(op="call_function", target=op) if node not in taken)
        found += filter(None, map(_branch, lasts))
    numbered: list[Sublayer] = []
    for each in sorted(found, key=lambda each: max(x for x in each.nodes if x.target in _MATRICES)):
        starts_layer = bool(numbered) and _starts_layer(numbered[-1], each)
        numbered.append(replace(each, layer=(numbered[-1].layer if numbered else 0) + starts_layer))
    return numbered


def left_alone(graph: fx.Graph, name: str, kind: Literal["recurrent", "experts"]) -> str | None:
    """A caveat for the pass `name`, if the graph has sublayers of a `kind` that the pass does not work on."""
    if not (count := sum(each.kind == kind for each in sublayers(graph))):
        return None
    what = "recurrent layers" if kind == "recurrent" else "layers of experts"
    return f"The pass '{name}' does not apply to the model's {count} {what}, and leaves them as they are."


def _starts_layer(before: Sublayer, each: Sublayer) -> bool:
    if each.mixes_tokens and before.mixes_tokens:  # Attention and a recurrent branch may lie side by side.
        return each.source is not before.source or each.kind == before.kind
    return each.mixes_tokens or not before.mixes_tokens


def _branch(last: fx.Node) -> Sublayer | None:
    end, join = last, next(iter(last.users))
    while len(end.users) == 1 and (join.target in (ops.norm, ops.scale) or _follows_experts(last, end, join)):
        end, join = join, next(iter(join.users))
    if join.target is not ops.add:
        return None
    stream = _stream_before(join, end)
    branch = sorted(node for node in ancestors([end], stream) if node.op != "placeholder")
    sources = {operand for node in branch for operand in node.all_input_nodes if operand in stream}
    if len(sources) != 1 or not _is_sublayer(branch, *sources):
        return None
    return Sublayer(0, _kind(branch), sources.pop(), tuple(branch), join)


def _follows_experts(last: fx.Node, end: fx.Node, total: fx.Node) -> bool:
    """Whether `total` widens the result of routed experts, or adds what is neither the stream nor attention."""
    if last.target is not ops.mix or total.target is not ops.add:
        return last.target is ops.mix and total.target in (ops.linear, ops.gain, ops.hadamard)
    earlier = ancestors([end])
    is_stream = bool(_through_sums(total, end) & earlier)
    return not is_stream and _kind(sorted(ancestors([total], earlier))) == "mlp"


def _kind(branch: list[fx.Node]) -> Kind:
    used = {node.target for node in branch}
    if used.intersection(ops.ATTENTIONS):
        return "attn"
    if any(callable(node.target) and ops.spec_of(node).mixes_tokens for node in branch):
        return "recurrent"
    return "experts" if ops.expert_linear in used else "mlp"


def _is_sublayer(branch: list[fx.Node], source: fx.Node) -> bool:
    """Not if it is a low-rank shortcut, which has no activation, or if it reads an earlier layer's keys or a source."""
    if any(node.target is ops.cross_attention for node in branch):
        return False
    plain = (ops.linear, ops.norm, ops.scale, ops.gain, ops.hadamard, ops.sparsify)
    is_shortcut = all(node.target in plain for node in branch)
    return not is_shortcut and all(node > source for node in branch if node.target is ops.linear)


def _stream_before(join: fx.Node, end: fx.Node) -> set[fx.Node]:
    """The values that reach `join`, or the sum that alone reads it, by a path without `end` and without linears."""
    if len(join.users) == 1 and (user := next(iter(join.users))).target is ops.add:
        join = user  # Parallel branches are summed with each other before the stream joins them.
    return _through_sums(join, end)


def _through_sums(total: fx.Node, but: fx.Node) -> set[fx.Node]:
    found, pending = set(), [total]
    while pending:
        node = pending.pop()
        if node is not but and node not in found:
            found.add(node)
            if node.target in (ops.add, ops.norm, ops.scale):
                pending += node.all_input_nodes
    return found
