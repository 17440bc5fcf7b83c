"""A pass that gives a tiny Llama every primitive and every kind of attention, for checking a backend's kernels."""

import torch
from infopt.passes import Pass, Stage

from infopt.ir import FloatWeight, ops
from infopt.ir.ops import Piece, composites
from infopt.ir.ports import graph_input

SIZES = {"num_hidden_layers": 3, "initializer_range": 0.08}
ROPE_SWITCH = 60


class EveryPrimitive(Pass):
    name = "every-primitive"
    stage = Stage.STRUCTURE

    def run(self, program, context):
        random = torch.Generator().manual_seed(0)

        def stored(*shape):
            return program.store("added", FloatWeight(0.3 * torch.randn(shape, generator=random)))

        lookup = next(program.nodes(ops.embedding))
        readers = list(lookup.users)
        with program.main.inserting_before(lookup.next):
            changed = _arithmetic(lookup, stored)
        for reader in readers:
            reader.replace_input_with(lookup, changed)

        first, second, third = program.nodes(ops.attention)
        first.kwargs = {**first.kwargs, "chunk": 11, "sinks": stored(4)}
        second.args, second.kwargs = (second.args[0], *first.args[1:]), {**second.kwargs, "layer": 0, "window": 7}
        third.update_kwarg("slopes", (0.5, 0.25, 0.1, 0.02))
        program.rope_switch, turn = ROPE_SWITCH, third.args[0]
        turn.target, turn.args = composites.long_rotary, (*turn.args, graph_input(program.main, "is_long"))
        turn.update_kwarg("long_frequencies", stored(8))
        return {}


def _arithmetic(lookup, stored):
    def call(op, *operands, **given):
        return lookup.graph.call_function(op, operands, given)

    x = call(ops.scale, lookup, factor=15.0)
    positive = call(ops.shift, call(composites.softplus, x), amount=0.5)
    difference = call(ops.sub, call(ops.sigmoid, x), call(ops.exp, call(ops.clamp, x, low=-1.0, high=0.5)))
    chosen = call(ops.select, x, call(ops.div, difference, call(ops.sqrt, positive)), call(ops.log, positive))
    bounded = call(composites.minimum, call(composites.absolute, x), call(composites.maximum, chosen, difference))
    sums = call(ops.scale, call(ops.sum_runs, bounded, size=16), factor=0.1)
    broadcast, backwards, every_other = Piece(0, 0, 6, 0, 1), Piece(1, 15, 5, -1, 16), Piece(1, 0, 5, 2, 16)
    mixed = call(ops.rearrange, sums, x, runs=4, pieces=(broadcast, backwards, every_other))
    swapped = call(ops.rearrange, mixed, chosen, runs=2, pieces=(Piece(1, 3, 20, 1, 32), Piece(0, 0, 12, 1, 32)))
    extra = call(ops.embedding, *lookup.args, table=stored(100, 80), offset=0, default_row=3)
    sliced = call(ops.rearrange, extra, runs=1, pieces=(Piece(0, 7, 64),))
    total = call(ops.add, call(ops.block_linear, swapped, weight=stored(4, 16, 16)), sliced)
    return call(ops.bias, call(ops.add, total, mixed), weight=stored(64))
