"""Writes docs/families.md: compiles a tiny random model of each causal family, and checks its logits."""

import argparse
import copy
import re
import sys
import textwrap
import warnings
from collections import defaultdict
from pathlib import Path

import numpy as np
import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import infopt
from infopt.errors import UnsupportedModelError

LAYERS, VOCABULARY, TOKENS = 6, 256, 40
TOLERANCE = 0.005
"""Of the logits' standard deviation."""
MAX_PARAMETERS = 30_000_000

SIZES = {
    r"vocab_size.*": VOCABULARY,
    r"max_position_embeddings|n_positions|max_seq_len|max_target_positions": 128,
    r"(num_hidden|num|n|decoder)_layers?": LAYERS,
    r"hidden_size|n_embd|d_model|word_embed_proj_dim|embedding_size": 64,
    r".*intermediate_size.*|.*ffn_(dim|hidden_size)|n_inner": 96,
    r"(num_attention|decoder_attention|num|n)_heads?": 4,
    r"num_key_value_heads|eos_token_id|num_experts_per_tok|n_group": 2,
    r".*_lora_rank|global_head_dim": 32,
    r"(v_|qk_nope_)?head_dim|hidden_size_per_layer_input|laurel_rank": 16,
    r"qk_rope_head_dim|rotary_dim|sliding_window|attention_chunk_size": 8,
    r"(num|num_local|n_routed|moe_num)_experts": 8,
    r"linear_(key|value)_head_dim|mamba_(d_state|d_head|head_dim)|(ssm_)?state_size|(mamba_)?chunk_size": 16,
    r"mamba_(n|num)_heads": 8,
    r"(mamba_)?n_groups|bos_token_id|topk_group|first_k_dense_replace|num_kv_shared_layers": 1,
    r"pad_token_id": 0,
    r"initializer_range": 0.1,
    r"is_decoder": True,
}
"""What replaces each field of a family's default config, by a pattern for its name."""

SWITCHES = re.compile("sliding_window|.*_experts|num_kv_shared_layers")
"""Fields that turn a feature on. They stay off where they are off by default."""

LAYER_KINDS = {
    "gpt_neo": {"attention_types": [[["global", "local"], LAYERS // 2]], "window_size": 8},
    "lfm2": {"layer_types": ["conv", "full_attention"] * (LAYERS // 2)},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * (LAYERS // 2)},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"] * (LAYERS // 2)},
    "mamba2": {"num_heads": 8},
    "falcon_h1": {"mamba_d_ssm": 128},
}
"""For families whose default does not fit that many layers, or is unlike their checkpoints."""


def shrunken(family: str) -> transformers.PretrainedConfig:
    config = transformers.AutoConfig.for_model(family).get_text_config(decoder=True)
    fields = {
        name: size
        for name, default in config.to_dict().items()
        for pattern, size in SIZES.items()
        if re.fullmatch(pattern, name) and not isinstance(default, list) and (default or not SWITCHES.fullmatch(name))
    }
    if "kv_lora_rank" in fields:  # Latent attention works out its own head size, and does not group its heads.
        fields = {name: size for name, size in fields.items() if name != "head_dim"} | {"num_key_value_heads": 4}
    return type(config)(**fields | LAYER_KINDS.get(family, {}))


def tiny_model(family: str) -> torch.nn.Module:
    config, make = shrunken(family), transformers.AutoModelForCausalLM.from_config
    with torch.device("meta"):
        if make(copy.deepcopy(config)).num_parameters() > MAX_PARAMETERS:
            raise ValueError("the config did not shrink")
    torch.manual_seed(0)
    return make(config, attn_implementation="eager").eval().requires_grad_(False)


def outcome(family: str, backend: str) -> tuple[str, str]:
    """One of "matched", "refused" and "untested", with the reason for a refusal. A wrong result ends the run."""
    ids = np.random.default_rng(0).integers(3, VOCABULARY, TOKENS).tolist()
    try:
        source = tiny_model(family)
        expected = source(torch.tensor([ids]), use_cache=False).logits[0].numpy()
    except Exception:  # A family's own code may raise anything at sizes that it was not written for.
        return "untested", ""
    if not np.isfinite(expected).all():
        return "untested", ""
    try:
        found = infopt.optimize(source, "none", backend=backend).logits(ids)
    except UnsupportedModelError as error:
        return "refused", short_reason(str(error))
    np.testing.assert_allclose(found, expected, rtol=0, atol=TOLERANCE * expected.std(), err_msg=family)
    return "matched", ""


def short_reason(message: str) -> str:
    """Without the details that would give each family a row of its own."""
    if found := re.search(r"the op aten\.(\w+)\S* in \S+ \(\S*?(\w+)\) (.*)\.$", message):
        return "The op `{}` in `{}` {}".format(*found.groups())
    reason = re.sub(r" \(\w+\)$", "", re.split(r"[.:] ", message.removesuffix("."))[-1])
    return reason[0].upper() + reason[1:]


def page(outcomes: dict[tuple[str, str], list[str]], backend: str) -> str:
    def listed(families: list[str]) -> str:
        return ", ".join(f"`{family}`" for family in families)

    matched, untested = outcomes["matched", ""], outcomes["untested", ""]
    refused = {reason: families for (kind, reason), families in outcomes.items() if kind == "refused"}
    reasons = sorted(refused, key=lambda reason: -len(refused[reason]))
    blocks = [
        "# Model families",
        f"`make families` writes this page, here with transformers {transformers.__version__}. A family is the "
        f"`model_type` in a model's `config.json`. Each one's default config is shrunk to {LAYERS} small layers with "
        f"random weights, and compiled for the backend `{backend}`. It matches if every logit of {TOKENS} tokens is "
        f"within {TOLERANCE:.1%} of a standard deviation of transformers' own.",
        "A real checkpoint can differ from its family's defaults, for example by having no experts. "
        "`infopt compile MODEL --dry-run` checks one. [Source models](models.md#families) has the limits.",
        f"## Matched ({len(matched)})",
        listed(matched),
        f"## Refused ({sum(map(len, refused.values()))})",
        "\n".join(["| Reason | Families |", "|---|---|", *(f"| {x} | {listed(refused[x])} |" for x in reasons)]),
        f"## Not tested ({len(untested)})",
        "transformers itself could not run the shrunken config of these.",
        listed(untested),
    ]
    wrapped = (x if x.startswith("|") else textwrap.fill(x, 120, break_on_hyphens=False) for x in blocks)
    return "\n\n".join(wrapped) + "\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    parser.add_argument("--backend", default="ort")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    outcomes = defaultdict(list)
    for family in sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES):
        outcomes[found := outcome(family, arguments.backend)].append(family)
        print(family, *found, file=sys.stderr, flush=True)
    arguments.output.write_text(page(outcomes, arguments.backend), encoding="utf-8")


if __name__ == "__main__":
    main()
