"""Only attention carries anything from one token to another, so whatever follows the last attention is needed for the
wanted tokens alone. For a prompt that skips the output head and the last MLP on all tokens but one."""

from torch import fx

from infopt.compile.pipeline.base import Fusion
from infopt.ir import Program, ops
from infopt.ir.analysis import ancestors, calls
from infopt.ir.ports import graph_features, graph_input, set_features


class SelectRows(Fusion):
    """Compute the output head, and all else after the last attention, for the wanted rows only."""

    name = "select-rows"

    def rewrite(self, graph: fx.Graph, program: Program) -> None:
        if program.task == "encode":  # Every row is wanted.
            return
        mixing = [node for node in calls(graph) if ops.spec_of(node).mixes_tokens]
        indexed = [user for name in ("ids", "positions") for user in graph_input(graph, name).users]
        features = graph_features(graph)
        every_token = ancestors([*mixing, *indexed, *filter(None, [features]), *graph.find_nodes(op="placeholder")])
        late = [node for node in graph.nodes if node not in every_token]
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
        set_features(graph, features)
