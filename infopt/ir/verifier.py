"""The rules of the IR, checked after every pass so that a fault is reported where it was made."""

import inspect
from collections.abc import Callable
from functools import cache
from typing import Any

from torch import fx

from infopt.errors import InvalidProgramError, first_line
from infopt.ir import ops
from infopt.ir.program import INPUTS, Program, graph_input, operands, weight_names
from infopt.ir.signature import MAIN
from infopt.ir.weights import FloatWeight, InputMajor, Weight

INDEX = 0
"""The width given to the inputs that have one integer for each token."""


def verify(program: Program) -> None:
    """Raise `InvalidProgramError` unless every graph is well formed."""
    if MAIN not in program.graphs:
        raise InvalidProgramError(f"the program has no graph named '{MAIN}'")
    for name, graph in program.graphs.items():
        nodes = list(graph.nodes)
        if tuple(node.target for node in nodes[: len(INPUTS)]) != INPUTS:
            raise InvalidProgramError(f"graph '{name}' must start with the inputs {INPUTS}")
        if nodes[-1].op != "output" or len(operands(nodes[-1])) != 2:
            raise InvalidProgramError(f"graph '{name}' must end by returning hidden states and logits")
        widths(program, graph)
        layers = [node.kwargs["layer"] for node in nodes if node.target is ops.attention]
        _require(len(set(layers)) == len(layers), f"graph '{name}' writes one layer's cache twice")


def widths(program: Program, graph: fx.Graph) -> dict[fx.Node, Any]:
    """The width of every value, as a tuple where a node has several results."""
    nodes = list(graph.nodes)
    found: dict[fx.Node, Any] = dict.fromkeys(nodes[: len(INPUTS)], INDEX)
    if graph is not program.main:
        found[graph_input(graph, "states")] = widths(program, program.main)[operands(program.main.output_node())[0]]
    for node in nodes[len(INPUTS) : -1]:
        try:
            _check_call(program, node, found)
            found[node] = _width(node.target, fx.map_arg(node.args, found.__getitem__), program.resolve(node))
        except (InvalidProgramError, TypeError) as error:
            raise InvalidProgramError(f"node '{node.name}': {first_line(error)}") from None
    return found


def _require(condition: object, message: str) -> None:
    if not condition:
        raise InvalidProgramError(message)


@cache
def _signature(op: Callable[..., Any]) -> inspect.Signature:
    return inspect.signature(op)


def _check_call(program: Program, node: fx.Node, earlier: dict[fx.Node, Any]) -> None:
    _require(node.target in ops.CANONICAL + ops.FUSED, f"{node.target} is not an op of the IR")
    _signature(node.target).bind(*node.args, **node.kwargs)
    for operand in node.all_input_nodes:
        _require(operand in earlier, f"it reads '{operand.name}' before that is computed")
    for name in weight_names(node):
        _require(name in program.weights, f"the weight '{name}' does not exist")


def _width(op: Any, inputs: Any, given: dict[str, Any]) -> Any:
    match op, inputs:
        case ops.embedding, [0]:
            _require(not isinstance(given["table"].layout, InputMajor), "its table is stored input-major")
            return _matrix(given["table"])[1]
        case ops.linear, [width]:
            return _linear_width(width, given["weight"], given["bias"])
        case ops.linears, [width]:
            _require(len({weight.format for weight in given["weights"]}) == 1, "its weights differ in format")
            sheets = {weight.layout.sheet for weight in given["weights"] if isinstance(weight.layout, InputMajor)}
            _require(len(sheets) <= 1, "its weights lie in different sheets")
            return tuple(_linear_width(width, *pair) for pair in zip(given["weights"], given["biases"], strict=True))
        case ops.norm, [width]:
            return _norm_width(width, **given)
        case ops.add_norm, [width, other] if width == other:
            return width, _norm_width(width, **given)
        case ops.rotary, [width, 0]:
            _require(width % given["head_size"] == 0, f"{width} columns are not whole heads of {given['head_size']}")
            _require(2 * given["frequencies"].shape[0] <= given["head_size"], "it turns more columns than a head has")
            return width
        case ops.attention, [query, key, value, 0]:
            return _attention_width(query, key, value, given["heads"], given["kv_heads"])
        case ops.activation, [width]:
            _require(given["kind"] in ops.ACTIVATIONS, f"there is no activation '{given['kind']}'")
            return width
        case ((ops.add | ops.mul), [width, other]) if width == other:
            return width
        case (ops.scale, [width]) | (ops.rows, [width, 0]):
            return width
        case ops.gain, [width]:
            _check_vector(given["weight"], width)
            return width
        case ops.sparsify, [width, 0]:
            _check_vector(given["thresholds"], width)
            return width
        case ops.hadamard, [width]:
            size = given["size"]
            _require(size.bit_count() == 1 and width % size == 0, f"{size} is not a power of two that divides {width}")
            return width
        case ops.pick, [tuple(results), int(index)] if index < len(results):
            return results[index]
    raise InvalidProgramError(f"{op.__name__} cannot take values of widths {list(inputs)}")


def _matrix(weight: Weight) -> tuple[int, ...]:
    _require(isinstance(weight, Weight) and len(weight.shape) == 2, "its weight must be the WeightName of a matrix")
    return weight.shape


def _check_vector(weight: Weight | None, size: int) -> None:
    fits = weight is None or (isinstance(weight, FloatWeight) and weight.shape == (size,))
    _require(fits, f"its bias or gain must be the WeightName of {size} floats")


def _linear_width(width: int, weight: Weight, bias: Weight | None) -> int:
    outputs, inputs = _matrix(weight)
    _require(inputs == width, f"its weight takes {inputs} columns but is given {width}")
    _check_vector(bias, outputs)
    return outputs


def _norm_width(width: int, kind: str, size: int, eps: float, weight: Weight | None, bias: Weight | None) -> int:
    _require(kind in ("rms", "layer"), f"there is no norm '{kind}'")
    _require(size > 0 and width % size == 0, f"{width} columns are not whole runs of {size}")
    _check_vector(weight, size)
    _check_vector(bias, size)
    return width


def _attention_width(query: int, key: int, value: int, heads: int, kv_heads: int) -> int:
    _require(kv_heads > 0 and heads % kv_heads == 0, f"{heads} heads cannot share {kv_heads} key-value heads equally")
    fits = heads > 0 and query % heads == 0 and key == value == query // heads * kv_heads
    _require(fits, f"widths {query}, {key} and {value} do not give {heads} and {kv_heads} heads of one size")
    return query
