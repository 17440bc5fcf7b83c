import json
import shutil

import pytest
import torch
from torch.distributions import Categorical, kl_divergence
from transformers import AutoModelForCausalLM

import infopt
from infopt.errors import UsageError
from tests.tiny import tiny_model, tiny_tokenizer

TEXT = "The quick brown fox jumps over the lazy dog. " * 14


def test_a_float_artifact_is_no_distance_from_its_source(model):
    quality = infopt.evaluate(model, TEXT)
    assert (quality.windows, quality.tokens, quality.top1_agreement) == (2, 256, 1)
    assert abs(quality.kl_mean) < 1e-6 and quality.perplexity == pytest.approx(quality.reference_perplexity, rel=1e-4)


def test_figures_are_those_of_torch(model, llama):
    other, ids = tiny_model(seed=1), torch.tensor(tiny_tokenizer()(TEXT).input_ids)
    ours, theirs = (Categorical(logits=each(ids[:512].view(2, 256)).logits[:, 128:]) for each in (llama, other))
    divergence, following = kl_divergence(theirs, ours), ids[1:513].view(2, 256)[:, 128:]
    quality = infopt.evaluate(model, TEXT, reference=other)
    found = [quality.kl_mean, quality.kl_standard_error, quality.kl_p99, quality.perplexity]
    half_gap, perplexity = divergence.mean(1).diff().abs() / 2, (-ours.log_prob(following)).mean().exp()
    assert found == pytest.approx(
        [float(x) for x in (divergence.mean(), half_gap, divergence.quantile(0.99), perplexity)], rel=2e-3
    )


@pytest.mark.parametrize("vocabulary", [100, 400])
def test_a_reference_with_another_vocabulary_is_refused(model, vocabulary):
    with pytest.raises(UsageError, match="vocabulary of 300"):
        infopt.evaluate(model, TEXT, reference=tiny_model(vocab_size=vocabulary))


def test_too_little_text_is_refused(model):
    with pytest.raises(UsageError, match="too few"):
        infopt.evaluate(model, "Hi")


def test_a_source_that_was_changed_in_memory_is_not_compared_with_its_files(source_folder):
    merged = AutoModelForCausalLM.from_pretrained(source_folder).requires_grad_(False)
    merged.model.layers[1].self_attn.q_proj.weight[3, 5] += 0.5
    model = infopt.optimize(merged, "none", backend="ort")
    with pytest.raises(UsageError, match=r"does not have the weights that were compiled.*reference="):
        infopt.evaluate(model, TEXT)
    same, base = (infopt.evaluate(model, TEXT, reference=each) for each in (merged, source_folder))
    assert same.kl_mean < 1e-6 < base.kl_mean
    assert same.reference == "a model in memory (the weights that were compiled)"
    assert base.reference == f"{source_folder} (not the weights that were compiled)"


def test_a_source_that_was_only_widened_is_the_same_until_its_files_change(tmp_path):
    for part in (tiny_model(num_hidden_layers=1).bfloat16(), tiny_tokenizer()):
        part.save_pretrained(tmp_path)
    model = infopt.optimize(AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32), "none", backend="ort")
    assert infopt.evaluate(model, TEXT).reference == f"{tmp_path} (the weights that were compiled)"
    tiny_model(seed=1, num_hidden_layers=1).bfloat16().save_pretrained(tmp_path)
    with pytest.raises(UsageError, match="its files have changed"):
        infopt.evaluate(model, TEXT)


def test_an_artifact_with_no_digest_of_its_source_is_still_evaluated(artifact, tmp_path):
    manifest = shutil.copytree(artifact, tmp_path / "old") / "infopt.json"
    fields = json.loads(manifest.read_text())
    del fields["source"]["weights_digest"]
    manifest.write_text(json.dumps(fields))
    quality = infopt.evaluate(infopt.load(manifest.parent), TEXT)
    assert quality.kl_mean < 1e-6 and "too old to say" in quality.reference


def test_chats_are_scored_on_their_replies(model, llama):
    other, tokenizer, asked = tiny_model(seed=1), tiny_tokenizer(), [{"role": "user", "content": "Hi"}]
    chat = [*asked, {"role": "assistant", "content": "Hello there"}]
    ids, count = tokenizer.apply_chat_template(chat, return_tensors="pt").input_ids, len("Hello there") + 1
    ours, theirs = (Categorical(logits=each(ids).logits[0, -count - 1 : -1]) for each in (llama, other))
    quality = infopt.evaluate(model, [{"messages": chat}], reference=other)
    assert (quality.tokens, quality.kl_mean) == (count, pytest.approx(float(kl_divergence(theirs, ours).mean()), 1e-3))
    assert infopt.evaluate(model, [asked]).tokens == len(model.generate(asked, 256, temperature=0).token_ids)
