"""Tiny models that between them have every op, weight format and kernel. The packed GPU check uses them too."""

import torch
from infopt.passes import Pass, Stage

import infopt
from infopt.ir import FloatWeight, QuantizedWeight, head, ops
from infopt.ir.weights.rounding import round_to_nearest
from tests.backends.primitives import SIZES, EveryPrimitive
from tests.tiny import DATA, HYBRIDS, MIXTURES, SLIDING, tiny_model, tiny_of


class Imported(Pass):
    """Gives the matrices encodings like those of quantized sources, and the head a screen."""

    name = "imported"
    stage = Stage.QUANTIZE

    def run(self, program, context):
        random, last = torch.Generator().manual_seed(0), head(program.main)
        screen = round_to_nearest(program.resolve(last)["weight"], 3, 64)
        encodings = [(4, 32, True), (6, 16, False), (5, 32, True), (3, 16, True), (8, 128, False)]
        matrices = {name: weight.dense() for name, weight in program.weights.items() if len(weight.shape) == 2}
        for number, (name, matrix) in enumerate(matrices.items()):
            bits, size, has_offsets = encodings[number % len(encodings)]
            groups = matrix.unflatten(1, (-1, size))
            offsets = 0.02 * torch.randn(groups.shape[:2], generator=random) * has_offsets
            scales = (groups - offsets[..., None]).abs().amax(2) / (2 ** (bits - 1) - 1)
            levels = ((groups - offsets[..., None]) / scales[..., None]).round().flatten(1).to(torch.int8)
            program.weights[name] = QuantizedWeight.from_levels(
                levels, scales, bits, size, offsets if has_offsets else None
            )
        last.target = ops.two_stage_linear
        last.kwargs = {"weight": last.kwargs["weight"], "screen": program.store("screen", screen)}
        return {}


class Caches(Pass):
    """Makes attention sparse, on a cache of 8 bits in the first layer."""

    name = "caches"
    stage = Stage.CACHE

    def run(self, program, context):
        random = torch.Generator().manual_seed(0)
        for node, cache in zip(program.nodes(ops.attention), ("int8", "float16"), strict=True):
            spread = program.store("spread", FloatWeight(0.5 + torch.rand(2 * 16, generator=random)))
            node.kwargs = {**node.kwargs, "cache": cache, "pages": 3, "columns": 6, "spread": spread}
        return {}


_SMALL = {"num_hidden_layers": 2, "initializer_range": 0.08, "init_std": 0.08}
_ODD = _SMALL | {"hidden_size": 200, "intermediate_size": 77, "num_key_value_heads": 1, "vocab_size": 301}
_WIDE = {"hidden_size": 192, "intermediate_size": 1000, "num_hidden_layers": 2, "layer_types": SLIDING[:2]}
_LONG = _SMALL | {"max_position_embeddings": 1024}
_ONE_LONG = _LONG | {"num_hidden_layers": 1, "initializer_range": 0.05}
_SOURCED = _SMALL | {"hidden_size": 128, "intermediate_size": 256, "vocab_size": 4200, "tie_word_embeddings": False}

MIXED = "mixed"
"""It has windows, a softcap, uneven heads, a change of basis and a draft graph."""
CASES = {
    MIXED: ("gemma2", _WIDE, "prune-heads:ratio=0.25:repair=false,quantize:bits=4,draft-layers:ratio=0.25"),
    "odd sizes": ("llama", _ODD, "quantize:bits=3:method=rtn:table_bits=5"),
    "softcaps": ("gemma2", _SMALL | {"layer_types": SLIDING[:2]}, "quantize:bits=4:group_size=64"),
    "head norms": ("qwen3", _SMALL, "quantize:bits=8"),
    "part rotary": ("phi", _SMALL, "none"),
    "learned positions": ("opt", _SMALL | {"do_layer_norm_before": False}, "sparsify:ratio=0"),
    "primitives": ("llama", SIZES, [EveryPrimitive()]),
    "sparse": ("gpt_neox", _ODD | {"num_attention_heads": 5}, "sparsify:allocate=false,quantize:bits=6:method=rtn"),
}
TVM_CASES = {
    "imported": ("llama", _SOURCED, [Imported()]),
    "caches": ("llama", _LONG, [Caches()]),
    "wide heads": ("llama", _ONE_LONG | {"head_dim": 160, "num_attention_heads": 2}, "none"),
    "many heads": (
        "llama",
        _ONE_LONG | {"hidden_size": 72, "num_attention_heads": 18, "num_key_value_heads": 1},
        "none",
    ),
    "softmax": ("softmax", {}, "quantize:bits=4:method=rtn"),
    **{kind: (kind, {}, "none") for kind in MIXTURES if kind != "softmax"},
    **{kind: (kind, {"initializer_range": 0.1}, "none") for kind in HYBRIDS},
}
"""ONNX Runtime has no CUDA kernels for most of these."""
ALL_CASES = CASES | TVM_CASES


def save_case(name, folder):
    family, sizes, passes = ALL_CASES[name]
    source = (tiny_of if family in MIXTURES | HYBRIDS else tiny_model)(family, **sizes)
    source = source.bfloat16() if name in CASES and name != MIXED else source
    infopt.optimize(source, passes, backend="ort", calibration=DATA[:4]).save(folder)
    return folder
