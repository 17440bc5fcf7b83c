"""Tiny models that between them have every op, weight format and kernel. The packed GPU check uses them too."""

import infopt
from tests.backends.primitives import SIZES, EveryPrimitive
from tests.tiny import DATA, SLIDING, tiny_model

_SMALL = {"num_hidden_layers": 2, "initializer_range": 0.08, "init_std": 0.08}
_ODD = _SMALL | {"hidden_size": 200, "intermediate_size": 77, "num_key_value_heads": 1, "vocab_size": 301}
_WIDE = {"hidden_size": 192, "intermediate_size": 1000, "num_hidden_layers": 2, "layer_types": SLIDING[:2]}

MIXED = "mixed"
"""Wide enough for tensor cores, with windows, a softcap, uneven heads, a change of basis and a draft graph."""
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


def save_case(name, folder):
    family, sizes, passes = CASES[name]
    source = tiny_model(family, **sizes)
    infopt.optimize(source if name == MIXED else source.bfloat16(), passes, backend="ort", calibration=DATA[:4]).save(
        folder
    )
    return folder
