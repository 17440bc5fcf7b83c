"""Each sublayer ends by adding to the residual stream, and the next begins by normalizing it. As one op, the sum is
normalized while it is still in registers or the nearest cache."""

from torch import fx

from infopt.compile.pipeline.base import Fusion
from infopt.ir import Program, ops, widths
from infopt.ir.program import operands


class FuseNorms(Fusion):
    """Run a residual sum and the norm that reads it as one op."""

    name = "fuse-norms"

    def rewrite(self, graph: fx.Graph, program: Program) -> None:
        width = widths(program, graph)
        for norm in graph.find_nodes(op="call_function", target=ops.norm):
            (total,) = operands(norm)
            if total.target is ops.add and norm.kwargs["size"] == width[total]:
                with graph.inserting_before(total):
                    fused = graph.call_function(ops.add_norm, total.args, norm.kwargs)
                    results = [graph.call_function(ops.pick, (fused, index)) for index in range(2)]
                norm.replace_all_uses_with(results[1])
                total.replace_all_uses_with(results[0])
