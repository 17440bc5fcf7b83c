"""Query, key and value read one value, as do gate and up. As one op they round that value once and wake the threads
once. The weights stay where they are, so nothing is copied."""

from torch import fx

from infopt.compile.pipeline.base import Fusion
from infopt.ir import Program, linear_groups, ops


class FuseLinears(Fusion):
    """Run linears that read the same value as one op."""

    name = "fuse-linears"

    def rewrite(self, graph: fx.Graph, program: Program) -> None:
        for group in linear_groups(graph):
            by_format: dict[str, list[fx.Node]] = {}
            for node in group:
                by_format.setdefault(program.resolve(node)["weight"].format, []).append(node)
            for nodes in by_format.values():
                if len(nodes) > 1:
                    _fuse(graph, nodes)


def _fuse(graph: fx.Graph, nodes: list[fx.Node]) -> None:
    weights, biases = (tuple(node.kwargs[slot] for node in nodes) for slot in ("weight", "bias"))
    with graph.inserting_before(nodes[0]):
        fused = graph.call_function(ops.linears, nodes[0].args, {"weights": weights, "biases": biases})
        for index, node in enumerate(nodes):
            node.replace_all_uses_with(graph.call_function(ops.pick, (fused, index)))
