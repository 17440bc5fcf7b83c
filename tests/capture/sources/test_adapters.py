"""The oracle is PEFT's own model, with the adapter beside the weights and not merged."""

import copy

import peft
import pytest
import torch
from gguf import GGMLQuantizationType as Kind

import infopt
from infopt.capture.sources.adapters import Adapter
from infopt.capture.sources.loading import find_source, load_model
from infopt.errors import UnsupportedModelError, UsageError
from tests.capture.sources.gguf_files import write_gguf
from tests.tiny import assert_close, random_ids, relative_error, source_logits, tiny_model, tiny_tokenizer

IDS = random_ids(20)


def small(**settings):
    return tiny_model(**{"num_hidden_layers": 2} | settings)


def trained(base, folder, tokens=None, **settings):
    """A saved `PeftModel` of a copy of `base`, with noise in place of training."""
    model = copy.deepcopy(base)
    if tokens:
        model.resize_token_embeddings(tokens, mean_resizing=False)
    adapted = peft.get_peft_model(model, peft.LoraConfig(**{"r": 4, "target_modules": "all-linear"} | settings))
    for weight in adapted.parameters():
        weight.data += 0.05 * torch.randn_like(weight) * weight.requires_grad
    adapted.save_pretrained(folder, save_embedding_layers=bool(tokens))
    return adapted.eval().requires_grad_(False)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("is_tied", "settings"),
    [
        (False, {"use_rslora": True, "rank_pattern": {"v_proj": 2}}),
        (False, {"use_dora": True}),
        (False, {"bias": "all"}),
        (True, {"target_modules": ["q_proj", "lm_head"]}),
        (True, {"target_modules": ["q_proj", "embed_tokens"]}),
        (False, {"tokens": 310, "modules_to_save": ["embed_tokens", "lm_head", "norm"]}),
        (True, {"tokens": 310}),
        (True, {"tokens": 310, "trainable_token_indices": [305, 309]}),
    ],
)
def test_a_merged_adapter_gives_pefts_logits(tmp_path, is_tied, settings):
    base, ids = small(tie_word_embeddings=is_tied, attention_bias=True), [*IDS, settings.get("tokens", 300) - 1]
    before, adapted = source_logits(base, IDS), trained(base, tmp_path, **settings)
    expected = source_logits(adapted, ids)
    for found in (find_source(base, adapter=Adapter.find(tmp_path)), find_source(adapted)):
        assert_close(source_logits(load_model(found)[0], ids), expected)
    assert relative_error(before, expected[:-1, :300]) > 0.05
    assert (source_logits(base, IDS) == before).all() and (source_logits(adapted, ids) == expected).all()


def test_an_adapter_alone_brings_its_base_and_its_tokenizer(source_folder, llama, tmp_path):
    base, tokenizer = copy.deepcopy(llama), tiny_tokenizer()
    base.name_or_path, tokenizer.chat_template = str(source_folder), "{{ messages[0].content }}"
    adapted = trained(base, tmp_path)
    tokenizer.save_pretrained(tmp_path)
    model = infopt.optimize(tmp_path, "none", backend="ort")
    assert_close(model.logits(IDS), source_logits(adapted, IDS))
    assert model.engine.artifact.text_files.chat_template == tokenizer.chat_template
    quality = infopt.evaluate(model, "Some words to score. " * 3)
    assert quality.kl_mean < 1e-6 and f"with the adapter {tmp_path}" in quality.reference


def test_a_folder_is_an_adapter_unless_it_has_a_models_weights(tmp_path):
    (base := small()).save_pretrained(tmp_path / "base")
    base.name_or_path = str(tmp_path / "base")
    adapted = trained(base, folder := tmp_path / "adapter")
    base.config.save_pretrained(folder)
    assert_close(source_logits(load_model(find_source(folder))[0], IDS), source_logits(adapted, IDS))
    base.save_pretrained(folder)
    assert_close(source_logits(load_model(find_source(folder))[0].requires_grad_(False), IDS), source_logits(base, IDS))


def test_half_precision_keeps_more_of_the_change_than_bfloat16_would(tmp_path):
    base = small().bfloat16()
    adapted = trained(copy.deepcopy(base).float(), tmp_path)
    model = load_model(find_source(base, adapter=Adapter.find(tmp_path)))[0]
    assert model.model.layers[0].mlp.up_proj.weight.dtype == torch.float16
    assert relative_error(source_logits(model.float(), IDS), source_logits(adapted, IDS)) < 4e-3


def test_a_quantized_base_is_widened(tmp_path):
    path = write_gguf(tmp_path / "tiny.gguf", base := small(), lambda _: Kind.Q4_0)
    adapted = trained(base, tmp_path / "adapter")
    model = load_model(find_source(path, adapter=Adapter.find(tmp_path / "adapter")))[0]
    assert relative_error(source_logits(model.float(), IDS), source_logits(adapted, IDS)) < 5e-3


@pytest.mark.parametrize(
    ("other", "cause"),
    [
        ({"hidden_size": 32}, "size mismatch"),
        ({"num_hidden_layers": 3}, "no place for .*layers.2"),
        ({"num_hidden_layers": 1}, "it lacks .*layers.1"),
        ({"family": "gpt_neox"}, "not found"),
    ],
)
def test_an_adapter_for_another_base_is_refused_from_the_config(tmp_path, other, cause):
    small().config.save_pretrained(tmp_path / "base")
    trained(small(**other), tmp_path / "adapter", target_modules=["dense" if "family" in other else "q_proj"])
    with pytest.raises(UsageError, match=f"does not fit this model: .*{cause}"):
        infopt.optimize(tmp_path / "base", adapter=tmp_path / "adapter")


def test_a_base_of_another_name_gets_a_notice(source_folder, llama, tmp_path, caplog):
    (base := copy.deepcopy(llama)).name_or_path = "someone/tin"
    trained(base, tmp_path)
    find_source(source_folder, adapter=Adapter.find(tmp_path))
    assert "trained on someone/tin" in caplog.text


def test_what_cannot_be_merged_is_refused(source_folder, artifact, tmp_path):
    prompt = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    peft.get_peft_model(small(), prompt).save_pretrained(tmp_path)
    with pytest.raises(UnsupportedModelError, match="changes no weights"):
        infopt.optimize(source_folder, adapter=tmp_path)
    with pytest.raises(UsageError, match="not a PEFT adapter"):
        infopt.optimize(source_folder, adapter=source_folder)
    with pytest.raises(UsageError, match="and not an artifact"):
        infopt.optimize(artifact, adapter=tmp_path)
