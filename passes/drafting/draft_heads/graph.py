"""Writes the trained network as a graph of the program, with its changes of basis folded into quantized linears."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, fx, nn

from infopt.errors import NumericalError
from infopt.ir import FloatWeight, Program, WeightName, ops
from infopt.ir.ports import graph_input, new_graph
from infopt.ir.weights import FloatEncoding, IntegerEncoding
from infopt.ir.weights.packing import BLOCK

from ...quantize.gptq import Gptq
from ...quantize.moments import Hessian
from .examples import EPS, Basis, Examples
from .network import BLOCKS, WIDTH, Block, Network
from .shared_ends import token_lookup

_BITS, _STATE_BITS = 4, 8
"""Hidden states have channels far larger than the rest, so the linears that read and write them keep more."""


def head_graph(program: Program, network: Network, examples: Examples, ids: Tensor, states: Tensor) -> fx.Graph:
    """Its weights are added to `program`. They are rounded to suit the inputs `ids` and `states`."""
    build = _Builder(program, ids, states)
    embedded = build.op(ops.embedding, graph_input(build.graph, "ids"), **token_lookup(program).kwargs)
    x = build.op(
        ops.add,
        build.linear(
            graph_input(build.graph, "states"), *_through(examples.state_basis, network.from_state), _STATE_BITS
        ),
        build.linear(build.norm(embedded), *_through(examples.token_basis, network.from_token)),
    )
    for block in network.blocks:
        assert isinstance(block, Block)
        normal = build.norm(x)
        gate, up = (build.linear(normal, each.weight, each.bias) for each in (block.gate, block.up))
        inner = build.op(ops.mul, build.op(ops.activation, gate, kind="silu"), up)
        x = build.op(ops.add, x, build.linear(inner, block.down.weight, block.down.bias))

    # The logits come straight from the narrow stream, which halves the largest matrix.
    x, weight, bias = build.norm(x), network.to_state.weight * network.gain, network.to_state.bias
    back, output = examples.state_basis.back.T, examples.output_weight
    hidden = build.linear(x, back @ weight, back @ bias + examples.state_basis.mean, _STATE_BITS)
    logits = build.linear(x, output @ weight, output @ bias + network.logit_bias)
    for op, given in examples.finishing:
        logits = build.op(op, logits, **given)
    build.graph.output((hidden, logits))
    return build.graph


def head_bytes(hidden: int, vocabulary: int) -> int:
    """The most that the graph's weights take."""
    narrow, states = WIDTH * (hidden + vocabulary + 4.5 * WIDTH * BLOCKS), 2 * WIDTH * hidden
    biases = vocabulary + hidden + WIDTH * (2 + 4 * BLOCKS)
    sizes = (
        (narrow, IntegerEncoding(_BITS, BLOCK)),
        (states, IntegerEncoding(_STATE_BITS, BLOCK)),
        (biases, FloatEncoding("float32")),
    )
    return round(sum(count * form.bytes_per_weight for count, form in sizes))


def _through(basis: Basis, linear: nn.Linear) -> tuple[Tensor, Tensor]:
    weight = linear.weight @ basis.into.T
    return weight, linear.bias - weight @ basis.mean


class _Builder:
    """Runs each node as it is added, so that a linear is rounded on what the rounded nodes before it really give."""

    def __init__(self, program: Program, ids: Tensor, states: Tensor) -> None:
        self.graph, self._program = new_graph(), program
        self._values = {graph_input(self.graph, "ids"): ids, graph_input(self.graph, "states"): states}

    def op(self, op: Callable[..., Any], *inputs: fx.Node, **attributes: Any) -> fx.Node:
        node = self.graph.call_function(op, inputs, attributes)
        self._values[node] = self._program.evaluate(node, self._values)
        return node

    def norm(self, x: fx.Node) -> fx.Node:
        return self.op(ops.norm, x, kind="rms", size=self._values[x].shape[1], eps=EPS, weight=None, bias=None)

    def linear(self, x: fx.Node, weight: Tensor, bias: Tensor, bits: int = _BITS) -> fx.Node:
        """The bias makes up for the mean error of rounding, so only the inputs' spread matters to it."""
        inputs, weight = self._values[x], weight.cpu()
        rounded = Gptq(Hessian([inputs.T.cov()]), BLOCK).quantize(weight, bits)
        if not rounded.scales.isfinite().all():
            raise NumericalError("The draft head's weights are too large. Does the model write nothing but one token?")
        names = {slot: WeightName(f"draft_head.{len(self.graph.nodes)}.{slot}") for slot in ("weight", "bias")}
        self._program.weights[names["weight"]] = rounded
        self._program.weights[names["bias"]] = FloatWeight(bias.cpu() + (weight - rounded.dense()) @ inputs.mean(0))
        return self.op(ops.linear, x, **names)
