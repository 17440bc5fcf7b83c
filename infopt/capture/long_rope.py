"""Rotary embeddings whose frequencies change with the length of the sequence."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from infopt.ir import FloatWeight, Program, ops
from infopt.ir.ports import graph_input


def modules_with(model: Any, *kinds: str) -> list[Any]:
    return [module for module in model.modules() if getattr(module, "rope_type", None) in kinds]


@contextmanager
def short_frequencies(model: Any) -> Iterator[None]:
    """Within it, the model keeps the frequencies that it has for short sequences."""
    kinds = {module: module.rope_type for module in modules_with(model, "dynamic", "longrope")}
    for module in kinds:
        module.rope_type, module.inv_freq = "default", module.original_inv_freq.clone()
    try:
        yield
    finally:
        for module, kind in kinds.items():
            module.rope_type = kind


def add_long_rope(program: Program, model: Any) -> None:
    """Give a program that was traced with `short_frequencies` the long ones too, if its context reaches them."""
    for module in modules_with(model, "longrope"):
        switch = module.config.rope_parameters["original_max_position_embeddings"]
        if program.max_context <= switch:
            continue
        frequencies = ROPE_INIT_FUNCTIONS["longrope"](module.config, "cpu", seq_len=switch + 1)[0]
        program.rope_switch, long = switch, program.store("long_rotary_frequencies", FloatWeight(frequencies))
        for node in program.nodes(ops.rotary):
            short = program.resolve(node)["frequencies"].dense()
            if short.shape == frequencies.shape and torch.allclose(short, module.original_inv_freq.float()):
                inputs = (*node.args, graph_input(program.main, "is_long"))
                with program.main.inserting_before(node):
                    both = program.main.call_function(ops.composites.long_rotary, inputs, dict(node.kwargs))
                both.update_kwarg("long_frequencies", long)
                node.replace_all_uses_with(both)
    program.prune()
