"""The oracle is the wrapper's own logits on text."""

import copy
import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, Gemma3ForConditionalGeneration, LlavaForConditionalGeneration, SiglipVisionModel
from transformers.models.gemma3 import modeling_gemma3

import infopt
from infopt.capture.sources.loading import find_source, load_model, load_source
from infopt.compile.compiler import Compilation
from infopt.errors import UnsupportedModelError, UsageError
from tests.capture.sources.wrappers import WRAPPERS, text_ids, tiny_wrapper
from tests.tiny import assert_close, source_logits, tiny_tokenizer

IDS = text_ids(20)
ROPE = {"rope_type": "default", "rope_theta": 1e4, "llama_4_scaling_beta": 0.5, "original_max_position_embeddings": 8}
MINISTRAL3 = {"model_type": "ministral3", "rope_parameters": ROPE}
GEMMA4_EXPERTS = {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 16}


@pytest.fixture(autouse=True)
def _without_gradients():
    with torch.no_grad():
        yield


def saved(wrapper, folder, rename=None):
    """`rename` gives each weight's name in the file from its name in memory, or None to leave it out."""
    wrapper.save_pretrained(folder, save_original_format=rename is None)
    if rename:
        weights = {rename(name): weight for name, weight in load_file(folder / "model.safetensors").items()}
        weights.pop(None, None)
        save_file(weights, folder / "model.safetensors")
    return folder


def text_model(source):
    return load_model(find_source(source))[0]


@pytest.mark.parametrize("family", WRAPPERS)
def test_a_checkpoint_and_a_loaded_wrapper_give_the_same_text_model(family, tmp_path, caplog):
    wrapper = tiny_wrapper(family)
    found = [load_model(find_source(source)) for source in (saved(wrapper, tmp_path), wrapper)]
    for model, _ in found:
        assert_close(source_logits(model, IDS), source_logits(wrapper, IDS))
        assert model.config.get_text_config() is model.config
        assert all(name.startswith(("model.", "lm_head.")) and "vis" not in name for name in model.state_dict())
    assert found[0][1].weights_digest == found[1][1].weights_digest
    assert [f"This {family} model is multimodal" in message for message in caplog.messages] == [True, True]


def test_the_text_family_is_the_one_that_the_inner_config_names(tmp_path):
    wrapper = tiny_wrapper("mistral3", MINISTRAL3)
    model, source = load_model(find_source(saved(wrapper, tmp_path)))
    assert (type(model).__name__, source.model_type) == ("Ministral3ForCausalLM", "ministral3")
    assert_close(source_logits(model, IDS), source_logits(wrapper, IDS))


@pytest.mark.parametrize("family", ["gemma3", "gemma3n", "gemma4", "mistral3", "qwen3_5", "qwen3_5_moe"])
def test_a_saved_wrapper_compiles(family, tmp_path):
    wrapper = tiny_wrapper(family, {"mistral3": MINISTRAL3, "gemma4": GEMMA4_EXPERTS}.get(family))
    model = infopt.optimize(saved(wrapper, tmp_path), "none", backend="ort")
    assert_close(model.logits(IDS), source_logits(wrapper, IDS))


@pytest.mark.parametrize(
    "layout",
    [
        {"model.language_model.": "language_model.model.", "lm_head.": "language_model.lm_head.", "model.": ""},
        {},
    ],
    ids=["language_model.model", "model.language_model"],
)
@pytest.mark.parametrize("is_tied", [False, True])
def test_both_layouts_load_and_the_outer_config_ties_the_head(layout, is_tied, tmp_path):
    def rename(name):
        return next((new + name.removeprefix(old) for old, new in layout.items() if name.startswith(old)), name)

    wrapper = tiny_wrapper("mistral3", {"tie_word_embeddings": False}, tie_word_embeddings=is_tied)
    checkpoint = find_source(saved(wrapper, tmp_path, rename))
    model = load_model(checkpoint)[0]
    assert_close(source_logits(model, IDS), source_logits(wrapper, IDS))
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == is_tied == checkpoint.config.tie_word_embeddings


def test_towers_are_not_built_or_needed_but_the_text_model_must_be_whole(tmp_path, monkeypatch):
    wrapper = tiny_wrapper("gemma3")
    monkeypatch.setattr(SiglipVisionModel, "__init__", lambda *_, **__: pytest.fail("A tower was built."))
    saved(wrapper, tmp_path, lambda name: name if "language_model" in name else None)
    assert_close(source_logits(text_model(tmp_path), IDS), source_logits(wrapper, IDS))
    saved(wrapper, tmp_path, lambda name: None if name.endswith("language_model.norm.weight") else name)
    with pytest.raises(UsageError, match=r"lacks 1 weights.*language_model\.norm"):
        text_model(tmp_path)


def test_a_loaded_wrapper_is_left_unchanged_and_is_the_reference_of_its_checkpoint(tmp_path):
    wrapper = tiny_wrapper("gemma3").bfloat16()
    for part in (wrapper, tiny_tokenizer()):
        part.save_pretrained(tmp_path)
    wrapper = Gemma3ForConditionalGeneration.from_pretrained(tmp_path).train()
    before = (repr(wrapper), copy.deepcopy(wrapper.config.to_dict()), wrapper.config.text_config._attn_implementation)
    model = infopt.optimize(wrapper, "none", backend="ort")
    assert (repr(wrapper), wrapper.config.to_dict(), wrapper.config.text_config._attn_implementation) == before
    assert all(module.training for module in wrapper.modules())
    for reference in (None, wrapper):
        quality = infopt.evaluate(model, "Some words to score. " * 3, reference=reference)
        assert quality.kl_mean < 1e-6 and quality.reference.endswith("(the weights that were compiled)")


def test_a_dry_run_counts_only_the_text_model_in_the_outer_configs_type(tmp_path):
    wrapper = tiny_wrapper("mistral3", tie_word_embeddings=True)
    wrapper.config.dtype, wrapper.config.text_config.dtype = torch.bfloat16, None
    wrapper.config.save_pretrained(tmp_path)
    (found,) = Compilation(source=tmp_path, passes="none", backend="ort").forecast()
    weights = sum(weight.numel() for weight in wrapper.model.language_model.parameters())
    assert found.predicted_size == pytest.approx(2 * weights, rel=0.02)


@pytest.mark.parametrize("has_generation_config", [False, True])
def test_generation_settings_come_from_the_wrapper(has_generation_config, tmp_path):
    wrapper = tiny_wrapper("gemma3", eos_token_id=[2, 106])
    wrapper.generation_config.update(do_sample=True, top_k=64, eos_token_id=None)
    saved(wrapper, tmp_path)
    if not has_generation_config:
        (tmp_path / "generation_config.json").unlink()
    settings = load_source(find_source(tmp_path)).generation
    assert (settings["eos_token_id"], settings.get("top_k")) == ([2, 106], 64 if has_generation_config else None)


def test_a_soft_cap_that_the_wrapper_ignores_is_ignored():
    wrapper = tiny_wrapper("gemma3", {"final_logit_softcapping": 2.0})
    expected = source_logits(wrapper, IDS)
    assert expected.max() > 2
    assert_close(infopt.optimize(wrapper, "none", backend="ort").logits(IDS), expected)


def test_a_wrapper_that_changes_the_logits_is_refused(tmp_path, monkeypatch):
    plain = LlavaForConditionalGeneration.forward

    def capped(*arguments, **options):
        output = plain(*arguments, **options)
        output.logits = 30 * (output.logits / 30).tanh()
        return output

    monkeypatch.setattr(LlavaForConditionalGeneration, "forward", capped)
    with pytest.raises(UnsupportedModelError, match=r"llava model: it applies a scale, soft cap"):
        text_model(saved(tiny_wrapper("llava"), tmp_path))


def test_a_wrapper_that_drops_a_long_window_is_refused(monkeypatch):
    plain = modeling_gemma3.Gemma3Model.forward

    def without_window(self, input_ids, **options):
        mask = torch.full((1, 1, input_ids.shape[1], input_ids.shape[1]), -1e9).triu(1)
        masks = {"full_attention": mask, "sliding_attention": mask}
        return plain(self, input_ids, **options | {"attention_mask": masks})

    monkeypatch.setattr(modeling_gemma3.Gemma3Model, "forward", without_window)
    with pytest.raises(UnsupportedModelError, match="other embeddings, positions, masks"):
        find_source(tiny_wrapper("gemma3", {"sliding_window": 128}))


def test_a_wrapper_with_no_head_is_refused():
    with pytest.raises(UnsupportedModelError, match="LlavaModel has no head"):
        find_source(tiny_wrapper("llava").model)


@pytest.mark.parametrize(
    ("family", "settings", "cause"),
    [
        ("paligemma", {}, "bidirectional"),
        ("gemma3", {"quantization_config": {"quant_method": "fp8"}}, "already quantized"),
        ("blip-2", {}, "does not run on text alone"),
    ],
)
def test_wrappers_are_refused_from_their_config_alone(family, settings, cause, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(AutoConfig.for_model(family).to_dict() | settings))
    with pytest.raises(UnsupportedModelError, match=cause):
        find_source(tmp_path)
