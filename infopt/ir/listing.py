"""A program as text for people, one node to a line."""

from typing import Any

from torch import fx

from infopt.ir.ports import all_outputs
from infopt.ir.program import Program
from infopt.ir.verifier import widths
from infopt.ir.weights import WeightName


def listing(program: Program) -> str:
    lines = []
    for name, graph in program.graphs.items():
        width = widths(program, graph)
        inputs = [str(node.target) for node in graph.find_nodes(op="placeholder") if node.users]
        lines.append(f"graph {name}({', '.join(inputs)}):")
        lines += [f"  {node}: {width[node]} = {_call(program, node)}" for node in graph.nodes if callable(node.target)]
        lines.append(f"  return {', '.join(f'{port}={node}' for port, node in all_outputs(graph).items())}\n")
    return "\n".join(lines)


def _call(program: Program, node: fx.Node) -> str:
    assert callable(node.target)
    given = [f"{key}={_attribute(program, value)}" for key, value in node.kwargs.items() if value is not None]
    return f"{node.target.__name__}({', '.join([*map(str, node.args), *given])})"


def _attribute(program: Program, value: Any) -> str:
    if isinstance(value, tuple):
        return f"({', '.join(_attribute(program, item) for item in value)})"
    if isinstance(value, WeightName):
        weight = program.weights[value]
        return f"{value}<{weight.format} {'x'.join(map(str, weight.shape))}>"
    return str(value)
