"""A graph from hidden states to the logits of a two-stage head's full table, for when a grammar overrules it."""

from infopt.ir import Program, head, ops
from infopt.ir.analysis import ancestors
from infopt.ir.ports import graph_input, graph_outputs, new_graph
from infopt.ir.program import attributes, operands
from infopt.ir.signature import EXACT_HEAD


def with_exact_head(program: Program) -> Program:
    """The program itself, unless it has a two-stage head."""
    if program.is_encoder or head(program.main).target is not ops.two_stage_linear:
        return program
    program, graph = program.copy(), new_graph()
    hidden, logits = graph_outputs(program.main).values()
    copies = {hidden: graph_input(graph, "states")}
    for node in sorted(ancestors([logits], stop=[hidden])):
        if node.target is ops.two_stage_linear:
            given = {"weight": attributes(node)["weight"], "bias": None}
            copies[node] = graph.call_function(ops.linear, (copies[operands(node)[0]],), given)
        else:
            copies[node] = graph.node_copy(node, copies.__getitem__)
    turned = operands(head(program.main))[0]  # Nothing reads it, but an output cannot be an input.
    graph.output((copies[turned], copies[logits]))
    program.graphs[EXACT_HEAD] = graph
    return program
