import copy
import json
from functools import partial

import pytest
import torch
from transformers import AutoConfig
from transformers.masking_utils import create_causal_mask
from transformers.models.llama import modeling_llama

import infopt
from infopt.capture import capture
from infopt.errors import UnsupportedModelError, UsageError
from infopt.ir import ops
from infopt.ir.verifier import kv_caches
from tests.tiny import HYBRIDS, ROPE_SWITCH, TRAITS, assert_close, random_ids, source_logits, tiny_model


@pytest.mark.parametrize(
    ("family", "overrides", "cause"),
    [
        ("rwkv", {}, r"op aten\.\w+.* in rwkv\.blocks\.0\.attention"),
        ("roberta", {"is_decoder": True}, "does not number its tokens 0, 1, 2"),
        ("llama", {"is_causal": False}, "bidirectional"),
        ("bert", {}, "an encoder"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "bidirectional"),
    ],
)
def test_unsupported_models_are_refused_by_cause(family, overrides, cause):
    with pytest.raises(UnsupportedModelError, match=cause):
        capture(tiny_model(family, **overrides))


def test_an_encoder_decoder_of_another_kind_is_refused_from_its_config_alone(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "speech_to_text"}))
    with pytest.raises(UnsupportedModelError, match="encoder-decoder"):
        infopt.optimize(tmp_path)


@pytest.mark.parametrize(
    ("family", "settings", "cause"),
    [
        ("vit", {}, "not a causal language model"),
        ("llama", {"architectures": ["LlamaForSequenceClassification"]}, "no head that predicts tokens"),
        ("rwkv", {}, r"op aten\.\w+.* in rwkv\.blocks\.0\.attention"),
    ],
)
def test_full_sized_models_are_refused_without_their_weights(family, settings, cause, tmp_path):
    AutoConfig.for_model(family, **settings).save_pretrained(tmp_path)
    with pytest.raises(UnsupportedModelError, match=cause):
        infopt.optimize(tmp_path)


def masked_llama(monkeypatch, **overlay):
    monkeypatch.setattr(modeling_llama, "create_causal_mask", partial(create_causal_mask, **overlay))
    return tiny_model(num_hidden_layers=1, max_position_embeddings=32_768)


@pytest.mark.parametrize("sees", [lambda b, h, q, k: q - k < 20, lambda b, h, q, k: q // 25 == k // 25])
def test_windows_and_chunks_that_only_the_mask_function_has_are_reproduced(monkeypatch, sees):
    source, ids = masked_llama(monkeypatch, and_mask_function=sees), random_ids(60)
    assert_close(capture(source).run(torch.tensor(ids))[1], source_logits(source, ids))


@pytest.mark.parametrize(
    "overlay",
    [
        {"and_mask_function": lambda b, h, q, k: (q + 5) // 64 == (k + 5) // 64},
        {"and_mask_function": lambda b, h, q, k: (q - k < 9000) | (k < 4)},
        {"and_mask_function": lambda b, h, q, k: (q - k < 50) | ((q - k) % 2 == 0)},
        {"and_mask_function": lambda b, h, q, k: k != 12_345},
        {"or_mask_function": lambda b, h, q, k: (q == 20_000) & (k > q)},
    ],
    ids=["shifted chunks", "sinks", "dilated", "a hidden token", "a token that looks ahead"],
)
def test_other_masks_are_refused_wherever_in_the_context_they_differ(monkeypatch, overlay):
    with pytest.raises(UnsupportedModelError, match=r"mask is not causal.*: token \d+ (sees|does not see) token"):
        capture(masked_llama(monkeypatch, **overlay))


def test_the_self_check_catches_attention_that_the_trace_cannot_see(monkeypatch):
    plain = modeling_llama.eager_attention_forward
    monkeypatch.setattr(
        modeling_llama, "eager_attention_forward", lambda m, q, *rest, **kw: plain(m, 1.1 * q, *rest, **kw)
    )
    with pytest.raises(UnsupportedModelError, match="its trace is off"):
        capture(tiny_model())


def test_the_source_is_left_unchanged():
    source = tiny_model().bfloat16().train()
    before = copy.deepcopy(source.state_dict())
    infopt.optimize(source, "quantize:bits=4:method=rtn", backend="ort")
    assert source.training and source.config._attn_implementation == "eager"
    assert list(source.state_dict()) == list(before)
    assert all(torch.equal(tensor, before[name]) for name, tensor in source.state_dict().items())


def test_weights_keep_their_type_and_memory():
    source = tiny_model(tie_word_embeddings=True).bfloat16()
    program = capture(source)
    table = program.weights["model.embed_tokens.weight"]
    assert table.tensor.data_ptr() == source.model.embed_tokens.weight.data_ptr()
    assert "lm_head.weight" not in program.weights


def test_a_joint_projection_becomes_one_linear_for_each_use():
    program = capture(tiny_model("gpt_neox"))
    first = [program.resolve(node)["weight"].shape for node in program.nodes(ops.linear)][:3]
    assert first == [(64, 64)] * 3


def captured(trait):
    family, settings = TRAITS[trait]
    return capture(tiny_model(family, **settings))


def test_layers_that_share_keys_and_values_share_a_cache():
    program = captured("shared caches")
    assert [node.kwargs["layer"] for node in program.nodes(ops.attention)] == [0, 1, 0, 1]
    assert [(each.kv_heads, each.head_size) for each in kv_caches(program).values()] == [(2, 16), (2, 32)]


def test_latent_attention_caches_the_latent_and_the_shared_key():
    caches = kv_caches(captured("latent attention")).values()
    assert [(each.kv_heads, each.head_size) for each in caches] == [(1, 40)] * 2


@pytest.mark.parametrize("trait", ["interleaved rotary", "partial interleaved rotary", "spelled-out attention"])
def test_other_pairings_of_rotary_columns_cost_nothing_at_run_time(trait):
    program = captured(trait)
    assert len([*program.nodes(ops.rotary)]) == 4 and not any(program.nodes(ops.rearrange))


def test_a_context_that_ends_before_longropes_switch_has_no_switch():
    family, settings = TRAITS["LongRoPE"]
    source = tiny_model(family, **settings)
    assert [capture(source, context).rope_switch for context in (ROPE_SWITCH, ROPE_SWITCH + 1)] == [None, ROPE_SWITCH]


def test_a_context_past_the_models_is_refused(llama):
    with pytest.raises(UsageError, match=r"257.*256"):
        capture(llama, max_context=257)


def test_remote_code_runs_only_when_trusted(tmp_path):
    marker, folder = tmp_path / "ran", tmp_path / "custom"
    tiny_model().save_pretrained(folder)
    (folder / "custom.py").write_text(
        f"open({str(marker)!r}, 'w').close()\n"
        "from transformers import LlamaConfig, LlamaForCausalLM\n"
        "class Config(LlamaConfig):\n    model_type = 'custom-llama'\n"
        "class Model(LlamaForCausalLM):\n    config_class = Config\n"
    )
    classes = {"AutoConfig": "custom.Config", "AutoModelForCausalLM": "custom.Model"}
    config = json.loads((folder / "config.json").read_text()) | {"model_type": "custom-llama", "auto_map": classes}
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(UsageError, match="--trust-remote-code"):
        infopt.optimize(folder, backend="ort")
    assert not marker.exists()
    assert infopt.optimize(folder, backend="ort", trust_remote_code=True).generate([5], 2, ignore_eos=True).token_ids
    assert marker.exists()


def test_a_checkpoint_that_lacks_weights_is_refused(tmp_path):
    tiny_model(num_hidden_layers=2).save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"num_hidden_layers": 3}))
    with pytest.raises(UsageError, match="lacks 9 weights"):
        infopt.optimize(tmp_path)


def test_an_indexer_limits_the_context_to_what_it_selects_whole(caplog):
    indexer = {"indexer_budget": 24, "indexer_n_heads": 2, "indexer_head_dim": 32}
    source, ids = tiny_model("qwen4_text", **HYBRIDS["delta rule"][1], **indexer), random_ids(24)
    program = capture(source)
    assert program.max_context == 24 and "limited to 24 tokens" in caplog.text
    assert_close(program.run(torch.tensor(ids))[1], source_logits(source, ids), 1e-3)
    with pytest.raises(UsageError, match="its attention is sparse"):
        capture(source, max_context=25)
