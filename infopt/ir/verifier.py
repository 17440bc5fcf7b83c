"""The rules of the IR, checked after every pass so that a fault is reported where it was made."""

import inspect
from functools import cache
from typing import Any

from torch import fx

from infopt.errors import InvalidProgramError, first_line
from infopt.ir.ops.spec import INDEX, SPECS, Op, require, spec_of
from infopt.ir.ops.static_state import cross_attention
from infopt.ir.ports import INPUTS, OUTPUTS, graph_features, graph_outputs
from infopt.ir.program import Program, operands, weight_names
from infopt.ir.signature import MAIN
from infopt.ir.state import KVCache, RecurrentState, State, StaticState


def verify(program: Program) -> None:
    """Raise `InvalidProgramError` unless every graph is well formed, and all agree on the state that they share."""
    require(MAIN in program.graphs, f"the program has no graph named '{MAIN}'")
    for name, graph in program.graphs.items():
        inputs, last = graph.find_nodes(op="placeholder"), next(reversed(graph.nodes))
        require(INPUTS.keys() >= {x.target for x in inputs}, f"graph '{name}' may have only the inputs {[*INPUTS]}")
        is_whole = last.op == "output" and len(OUTPUTS) <= len(operands(last)) <= len(OUTPUTS) + (name == MAIN)
        require(is_whole, f"graph '{name}' must end by returning hidden states and logits")
    kv_caches(program)
    for node in program.nodes(*SPECS):
        is_foreign = spec_of(node).state if program.is_encoder else spec_of(node).reads_whole_texts
        require(not is_foreign, f"a program that is to {program.task} cannot have the op of node '{node.name}'")
    _verify_static_state(program)
    if features := graph_features(program.main):
        width, hidden = widths(program, program.main), graph_outputs(program.main)["hidden"]
        require(width[features] == width[hidden], "the features must be as wide as the hidden states")
    if recurrent_states(program):  # Nothing could take back what another graph did to the model's state.
        own = set(_states(program, program.main).values())
        others = (x for name, graph in program.graphs.items() if name != MAIN for x in _states(program, graph).values())
        are_apart = all(isinstance(state, KVCache) and state not in own for state in others)
        require(
            are_apart, f"with recurrent layers, only the graph '{MAIN}' may keep a state, but for a cache of its own"
        )


def _verify_static_state(program: Program) -> None:
    declared = _static_states(program)
    require(len(declared) == bool(program.encoder), "a program has one static state if it has an encoder, or else none")
    if encoder := program.encoder:
        verify(encoder)
        made = widths(encoder, encoder.main)[graph_outputs(encoder.main)["logits"]]
        require(made == declared.pop().values_per_token, "the encoder does not make the static state that is read")


def static_state(program: Program) -> StaticState | None:
    return next(iter(_static_states(program)), None)


def _static_states(program: Program) -> set[StaticState]:
    graphs = (
        graph for graph in program.graphs.values() if graph.find_nodes(op="call_function", target=cross_attention)
    )
    return {state for graph in graphs for state in _states(program, graph).values() if isinstance(state, StaticState)}


def kv_caches(program: Program) -> dict[int, KVCache]:
    """What the ops of every graph declare, by name and in order."""
    found: dict[int, KVCache] = {}
    for name, graph in program.graphs.items():
        written: dict[int, list[fx.Node]] = {}
        for node, state in _states(program, graph).items():
            if isinstance(state, KVCache):
                first, new = found.setdefault(state.layer, state), operands(node)[1:]
                fault = f"declares the cache of layer {state.layer} otherwise than before: {state}, not {first}"
                require(first == state, f"node '{node.name}' of graph '{name}' {fault}")
                is_same = written.setdefault(state.layer, new) == new
                require(is_same, f"graph '{name}' writes one layer's cache twice, with different keys or values")
    return found


def recurrent_states(program: Program) -> dict[fx.Node, RecurrentState]:
    declared = (item for graph in program.graphs.values() for item in _states(program, graph).items())
    return {node: state for node, state in declared if isinstance(state, RecurrentState)}


def _states(program: Program, graph: fx.Graph) -> dict[fx.Node, State]:
    width = widths(program, graph)
    return {
        node: declare(*map(width.get, operands(node)), **program.resolve(node))
        for node in graph.nodes
        if callable(node.target) and (declare := spec_of(node).state)
    }


def widths(program: Program, graph: fx.Graph) -> dict[fx.Node, Any]:
    """The width of every value, as a tuple where a node has several results."""
    found: dict[fx.Node, Any] = {}
    for node in graph.nodes:
        if node.op == "placeholder":
            found[node] = _input_width(program, graph, str(node.target))
        elif node.op != "output":
            try:
                _check_call(program, node, found)
                found[node] = spec_of(node).width(*fx.map_arg(node.args, found.__getitem__), **program.resolve(node))
            except (InvalidProgramError, TypeError) as error:
                raise InvalidProgramError(f"node '{node.name}': {first_line(error)}") from None
    return found


def _input_width(program: Program, graph: fx.Graph, name: str) -> int:
    if name == "states":
        return INDEX if graph is program.main else widths(program, program.main)[graph_outputs(program.main)["hidden"]]
    if name == "frames":
        return program.frame_width
    return 1 if INPUTS[name] == "float32" else INDEX


@cache
def _signature(op: Op) -> inspect.Signature:
    return inspect.signature(op)


def _check_call(program: Program, node: fx.Node, earlier: dict[fx.Node, Any]) -> None:
    require(node.target in SPECS, f"{node.target} is not an op of the IR")
    _signature(node.target).bind(*node.args, **node.kwargs)
    for operand in node.all_input_nodes:
        require(operand in earlier, f"it reads '{operand.name}' before that is computed")
    for name in weight_names(node):
        require(name in program.weights, f"the weight '{name}' does not exist")
