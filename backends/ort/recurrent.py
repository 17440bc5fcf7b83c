"""Recurrent layers in the graphs that the executor steps.

The runtime's ops take packed chains of tokens, each from a state of its own. So a step is cut into such runs: one for
the tokens of each sequence that settle, whose final state is kept, and one for the path to each leaf of its drafts.
"""

import itertools
from collections.abc import Sequence

import numpy as np
from onnx_ir import Value
from torch import fx

from infopt.ir import ops
from infopt.ir.program import attributes, operands
from infopt.ir.state import NO_STATE
from infopt.ir.verifier import recurrent_states

from .lowering import Lowering
from .plan import state_name
from .writer import CONTRIB, FLOAT, INT32, INT64


class RecurrentLayers:
    """`runs.py` fills the inputs that this adds."""

    def __init__(self, lowering: Lowering) -> None:
        self._lowering, self._writer = lowering, lowering.writer
        self._states, self._logged = recurrent_states(lowering.program), list[Value]()
        self._total, self._written = sum(self._states.values(), NO_STATE), NO_STATE
        self.sizes: list[int] = []
        """Of the states, in the order that they lie in."""

    def write(self, node: fx.Node) -> Value:
        writer, state, number = self._writer, self._states[node], len(self.sizes)
        op, constant, widths = writer.op, writer.constant, [self._lowering.widths[x] for x in operands(node)[1:]]
        own = [self._lowering.read(x, FLOAT) for x in operands(node)[1:]]
        self._logged += [op("Gather", x, self._index("logged", "drafts")) for x in own]
        log = writer.input("replayed", FLOAT, "replays", self._total.inputs)
        bounds = itertools.pairwise(itertools.accumulate(widths, initial=self._written.inputs))
        replayed = [op("Slice", log, *(constant([n]) for n in (*bound, 1))) for bound in bounds]
        rows = [
            op("Gather", op("Concat", *x, axis=0), self._index("run_items", "items"))
            for x in zip(own, replayed, strict=True)
        ]
        past = writer.input(state_name("past", number), FLOAT, "sequences", state.size)
        starts = writer.input("run_starts", INT32, "bounds")
        past = op("Gather", past, self._index("run_owners", "runs"))
        write = self._convolution if node.target is ops.causal_conv else self._linear_attention
        result, present = write(node, rows, starts, past)
        kept = op("Reshape", op("Gather", present, self._index("settling_runs", "sequences")), constant([0, -1]))
        writer.output(state_name("present", number), kept, FLOAT, "sequences", state.size)
        self.sizes.append(state.size)
        self._written += state
        return op("Gather", result, self._index("token_items", "tokens"))

    def finish(self) -> None:
        if self._logged:
            log = self._writer.op("Concat", *self._logged, axis=1)
            self._writer.output("log", log, FLOAT, "drafts", self._total.inputs)

    def _index(self, name: str, length: str) -> Value:
        return self._writer.input(name, INT64, length)

    def _shaped(self, x: Value, *shape: int) -> Value:
        return self._writer.op("Reshape", x, self._writer.constant([0, *shape]))

    def _convolution(self, node: fx.Node, rows: list[Value], starts: Value, past: Value) -> Sequence[Value]:
        past = self._shaped(past, self._lowering.widths[node], -1)
        taps = conv_weight(self._lowering, node)
        return self._writer.ops(2, "VarlenCausalConvWithState", *rows, taps, starts, None, past, domain=CONTRIB)

    def _linear_attention(self, node: fx.Node, rows: list[Value], starts: Value, past: Value) -> Sequence[Value]:
        (query, key, value, decay, *beta), width = rows, self._lowering.widths
        heads, key_heads = (attributes(node)[name] for name in ("heads", "key_heads"))
        result, present = self._writer.ops(
            2,
            "GatedDeltaNet",
            *(self._shaped(query, key_heads, -1), self._shaped(key, key_heads, -1), self._shaped(value, heads, -1)),
            starts,
            decay if width[operands(node)[4]] == heads else self._shaped(decay, heads, -1),
            beta[0] if beta else None,
            self._shaped(past, heads, width[node] // heads, -1),
            domain=CONTRIB,
            scale=1.0,
            update_rule="gated_delta" if beta else "gated",
        )
        return self._shaped(result, -1), present


def conv_weight(lowering: Lowering, node: fx.Node) -> Value:
    """As `[channels, 1, taps]`."""
    taps = lowering.program.resolve(node)["weight"].dense().numpy()
    return lowering.dialect.array(f"{attributes(node)['weight']}.T", lambda: np.expand_dims(taps.T, 1))
