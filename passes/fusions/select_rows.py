"""Only attention carries anything from one token to another, so whatever follows the last attention is needed for the
wanted tokens alone. For a prompt that skips the output head and the last MLP on all tokens but one."""

from torch import fx

from infopt.compile.pipeline.base import Fusion
from infopt.ir import Program, ops
from infopt.ir.analysis import ancestors
from infopt.ir.program import graph_input


class SelectRows(Fusion):
    """Compute the output head, and all else after the last attention, for the wanted rows only."""

    name = "select-rows"

    def rewrite(self, graph: fx.Graph, program: Program) -> None:
        by_position = [node for node in graph.nodes if node.target in (ops.attention, ops.rotary, ops.embedding)]
        every_token = ancestors(by_position) | {graph_input(graph, name) for name in ("states", "generated")}
        late = [node for node in graph.nodes if node not in every_token and node.op != "placeholder"]
        # Whatever needs every token goes first, so that each selection has its source before it.
        for node in late[:-1]:
            graph.output_node().prepend(node)
        selected: dict[fx.Node, fx.Node] = {}
        with graph.inserting_before(late[0]):
            for node in late:
                for source in node.all_input_nodes:
                    if source in every_token:
                        if source not in selected:
                            selected[source] = graph.call_function(ops.rows, (source, graph_input(graph, "wanted")))
                        node.replace_input_with(source, selected[source])
