"""The op set. Each op is declared once: a plain PyTorch definition, which is the oracle for every backend, and a spec.

Values are token-major: float32 `[tokens, width]`, or `[tokens]` for ids, positions and flags. A node's positional
arguments are values, and its keyword arguments are attributes.
"""

from infopt.ir.ops import composites
from infopt.ir.ops.columns import Piece, hadamard, pick, rearrange, rows, sum_runs
from infopt.ir.ops.experts import expert_linear, expert_rows, mix, take, top_k
from infopt.ir.ops.low_rank import low_rank
from infopt.ir.ops.matrices import block_linear, embedding, linear, linears
from infopt.ir.ops.norms import add_norm, norm
from infopt.ir.ops.pointwise import (
    ACTIVATIONS,
    activation,
    add,
    bias,
    clamp,
    div,
    exp,
    gain,
    log,
    mul,
    scale,
    select,
    shift,
    sigmoid,
    sparsify,
    sqrt,
    sub,
)
from infopt.ir.ops.recurrent import causal_conv, linear_attention
from infopt.ir.ops.self_attention import attention, rotary
from infopt.ir.ops.spec import SPECS, spec_of
from infopt.ir.ops.static_state import cross_attention
from infopt.ir.ops.two_stage import two_stage_linear
from infopt.ir.ops.whole_texts import encoder_attention, pool

CANONICAL = tuple(op for op, each in SPECS.items() if not each.is_fused)
"""What capture produces, passes rewrite and artifacts store."""

FUSED = tuple(op for op, each in SPECS.items() if each.is_fused)
"""What the fusions add on the way to a backend."""

ATTENTIONS = (attention, encoder_attention)

__all__ = [
    "ACTIVATIONS",
    "ATTENTIONS",
    "CANONICAL",
    "FUSED",
    "Piece",
    "activation",
    "add",
    "add_norm",
    "attention",
    "bias",
    "block_linear",
    "causal_conv",
    "clamp",
    "composites",
    "cross_attention",
    "div",
    "embedding",
    "encoder_attention",
    "exp",
    "expert_linear",
    "expert_rows",
    "gain",
    "hadamard",
    "linear",
    "linear_attention",
    "linears",
    "log",
    "low_rank",
    "mix",
    "mul",
    "norm",
    "pick",
    "pool",
    "rearrange",
    "rotary",
    "rows",
    "scale",
    "select",
    "shift",
    "sigmoid",
    "sparsify",
    "spec_of",
    "sqrt",
    "sub",
    "sum_runs",
    "take",
    "top_k",
    "two_stage_linear",
]
