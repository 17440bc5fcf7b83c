"""A checkpoint's own multi-token prediction layer. It is a whole layer of the model's kind, so it is traced.

It drafts as EAGLE does, from the last hidden states. Of several such layers, the first serves every depth.
"""

from typing import Any

from torch import Tensor, fx

from infopt.artifact.manifest import Source
from infopt.capture.multi_token import STATES, TOKENS, first_layer_config, trace_first_layer
from infopt.capture.sources.loading import find_source
from infopt.errors import UsageError
from infopt.ir import Program, WeightName, ops
from infopt.ir.analysis import ancestors
from infopt.ir.ports import graph_outputs, set_features
from infopt.ir.verifier import recurrent_states
from infopt.runtime.speculation.eagle import EAGLE

from ..shared_ends import finishing_ops, output_layer
from .builder import Builder, ImportedHead, model_sizes


class MultiTokenLayer(ImportedHead):
    kind = "multi-token prediction"

    def __init__(self, source: Source) -> None:
        if not source.name:
            raise UsageError("draft-heads:from=model reads the model's checkpoint, and this model was only in memory.")
        self._checkpoint = find_source(source.name, source.revision)
        first_layer_config(self._checkpoint)

    def add_features(self, program: Program) -> None:
        set_features(program.main, graph_outputs(program.main)["hidden"])

    def graphs(self, program: Program, rows: Tensor) -> dict[str, fx.Graph]:
        traced, build = trace_first_layer(self._checkpoint, program.max_context), Builder(program)
        if recurrent_states(traced):
            raise UsageError(
                "This model's multi-token prediction layer is recurrent, and drafts could not be taken back."
            )
        hidden = _copy(traced, build)
        logits = build.linear(hidden, "lm_head", *output_layer(program, rows, model_sizes(program)[1]))
        for op, given in finishing_ops(program):
            logits = build.op(op, logits, **given)
        build.graph.output((hidden, logits))
        return {EAGLE: build.graph}


def _copy(traced: Program, build: Builder) -> fx.Node:
    """The layer, with the real inputs in place of its stand-ins."""

    def moved(leaf: Any) -> Any:
        return build.store(leaf, traced.weights[leaf]) if isinstance(leaf, WeightName) else leaf

    hidden, cache = graph_outputs(traced.main)["hidden"], build.own_cache()
    inputs, copies = {TOKENS: build.embedding(), STATES: build.input("states")}, dict[fx.Node, fx.Node]()
    for node in sorted(ancestors([hidden])):
        given: Any = dict(node.kwargs)
        if not callable(node.target):
            copies[node] = build.input(node.target)
        elif node.target is ops.embedding and given["table"] in inputs:
            copies[node] = inputs[given["table"]]
        else:
            if node.target is ops.attention:
                given |= cache | {"layer": cache["layer"] + given["layer"]}
            operands: Any = fx.map_arg(node.args, copies.__getitem__)
            copies[node] = build.op(node.target, *operands, **{slot: moved(leaf) for slot, leaf in given.items()})
    return copies[hidden]
