"""Embedders and cross-encoders of each family, on both backends, against transformers."""

import json

import numpy as np
import pytest
import torch

import infopt
from infopt.errors import UnsupportedModelError, UsageError
from tests.conftest import BACKENDS
from tests.tiny import assert_close
from tests.tiny_encoders import (
    FAMILIES,
    encoder_model,
    encoder_tokenizer,
    hidden_states,
    mean_embeddings,
    save_embedder,
    source_scores,
    texts_of,
)

TEXTS = texts_of(5, 170, 0, 31, 30, 5, 300, 63)
_BIDIRECTIONAL = {"use_bidirectional_attention": True, "sliding_window": 12, "sliding_window_pattern": 2}


def on_each_backend(source, folder, **options):
    infopt.optimize(source, "none", **options).save(folder)
    return [infopt.load(folder, backend=backend) for backend in BACKENDS]


@pytest.mark.parametrize(("family", "settings"), [*((each, {}) for each in FAMILIES), ("gemma3_text", _BIDIRECTIONAL)])
def test_embeddings_are_those_of_transformers(family, settings, tmp_path):
    source = encoder_model(family, **settings)
    for model in on_each_backend(save_embedder(tmp_path / "source", source), tmp_path / "out"):
        assert_close(model.embed(TEXTS), mean_embeddings(source, TEXTS))


@pytest.mark.parametrize(
    ("family", "labels", "settings"),
    [("bert", 1, {}), ("roberta", 3, {}), ("modernbert", 1, {"classifier_pooling": "mean"}), ("qwen3", 1, {})],
)
def test_scores_are_those_of_transformers(family, labels, settings, tmp_path):
    source, tokenizer = encoder_model(family, labels, **settings), encoder_tokenizer(family == "bert")
    for model in on_each_backend(source, tmp_path / "out", tokenizer=tokenizer):
        assert_close(model.rerank("w1 w2", TEXTS), source_scores(source, tokenizer, "w1 w2", TEXTS), 1e-3)


@pytest.mark.parametrize("prompt", ["", "query query "])
def test_every_pooling_and_a_dense_layer_follow_the_folder(prompt, tmp_path):
    kinds = ["lasttoken", "cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean"]
    source, dense = encoder_model(num_hidden_layers=1), torch.nn.Linear(6 * 64, 20).requires_grad_(False)
    files = {
        "config_sentence_transformers": {"prompts": {"a": prompt}, "default_prompt_name": "a"},
        "sentence_bert_config": {"max_seq_length": 40, "do_lower_case": True},
    }
    save_embedder(tmp_path / "source", source, {"pooling_mode": kinds, "include_prompt": False}, [dense], **files)
    expected = []
    for text in TEXTS:
        skipped = 3 if prompt else 0
        rows = hidden_states(source, prompt + text, limit=40)[skipped:]
        ranks = torch.arange(len(rows))[:, None] + skipped + 1
        sums = rows.mean(0), rows.sum(0) / len(rows) ** 0.5, (rows * ranks).sum(0) / ranks.sum()
        expected.append(dense(torch.cat([rows[-1], rows[0], rows.amax(0), *sums])).tanh())
    for model in on_each_backend(tmp_path / "source", tmp_path / "out"):
        assert_close(model.embed([text.upper() for text in TEXTS]), torch.stack(expected))


def test_a_bare_encoder_in_memory_takes_the_mean_of_token_ids(caplog):
    source, ids = encoder_model(num_hidden_layers=1), [[5, 6, 7], [9]]
    found = infopt.optimize(source, "none", backend="ort").embed(ids)
    assert_close(found, np.stack([source(torch.tensor([each]))[0][0].mean(0) for each in ids]))
    assert "the mean over its tokens" in caplog.text


@pytest.mark.parametrize(
    ("name", "content", "error", "cause"),
    [
        ("modules.json", [{"type": "x.SpladePooling", "path": ""}], UnsupportedModelError, "are SpladePooling"),
        ("modules.json", {"a": 1}, UsageError, "Cannot read the modules.json"),
        ("1_Pooling/config.json", {"pooling_mode": "median"}, UsageError, "1_Pooling/config.json .* 'median'"),
        ("2_Dense/config.json", {"activation_function": "os.abort"}, UsageError, "abort is not one of torch.nn's"),
        ("config_sentence_transformers.json", {"default_prompt_name": "b"}, UsageError, "default prompt 'b'"),
    ],
)
def test_a_folder_that_cannot_be_followed_is_refused(name, content, error, cause, tmp_path):
    save_embedder(tmp_path, encoder_model(num_hidden_layers=1), after=[torch.nn.Linear(64, 8)])
    (tmp_path / name).write_text(json.dumps(content))
    with pytest.raises(error, match=cause):
        infopt.optimize(tmp_path)
