"""Passes, measures and exports of encoders."""

import json

import numpy as np
import onnxruntime
import pytest
import scipy.stats
import torch

import infopt
from infopt.calibration.encoder_texts import groups
from infopt.errors import UsageError
from tests.conftest import BACKENDS, record
from tests.tiny import assert_close
from tests.tiny_encoders import (
    encoder_model,
    encoder_tokenizer,
    mean_embeddings,
    save_embedder,
    source_scores,
    texts_of,
)

TEXTS = texts_of(*range(3, 43), seed=1)


def cosines(model, source):
    return (model.embed(TEXTS) * mean_embeddings(source, TEXTS)).sum(1)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(("passes", "least"), [("quantize:bits=8", 0.999), ("quantize:bits=4", 0.9)])
def test_eval_gives_the_cosine_that_quantization_leaves(embedder, backend, passes, least):
    calibration = texts_of(*[40] * 40) if "4" in passes else None
    model = infopt.optimize(embedder.with_name("source"), passes, backend=backend, calibration=calibration)
    expected, found = cosines(model, encoder_model()), infopt.evaluate(model, TEXTS)
    assert least < expected.mean() < 1 - 1e-6
    assert (found.mean, found.least) == pytest.approx((expected.mean(), expected.min()), abs=1e-5)


def test_eval_gives_a_cross_encoders_rank_correlation(reranker):
    model = infopt.optimize(reranker.with_name("source"), "quantize:bits=3:method=rtn", backend="ort")
    found = infopt.evaluate(model, TEXTS[:10])
    assert found.measure == "rank correlation" and 0 < found.mean < 1
    source, correlations = encoder_model(labels=1), []
    for group in groups(TEXTS[:10], model.runner.inputs, "rerank"):
        theirs = [source(torch.tensor([x.ids]), token_type_ids=torch.tensor([x.token_types])).logits for x in group]
        correlations.append(scipy.stats.spearmanr(model.runner.run(group)[:, 0], torch.cat(theirs)[:, 0]).statistic)
    assert found.mean == pytest.approx(np.mean(correlations))


@pytest.mark.parametrize("passes", ["prune-heads:ratio=0.13", "prune-mlp:ratio=0.2", "skip-layers:ratio=0.17"])
def test_structural_passes_remove_what_does_nothing(passes, tmp_path):
    source = encoder_model(num_hidden_layers=3, intermediate_size=128)
    source.encoder.layer[1].attention.output.dense.weight.zero_()
    source.encoder.layer[1].attention.output.dense.bias.zero_()
    for layer in source.encoder.layer:
        layer.output.dense.weight[:, 64:] = 0
    folder = save_embedder(tmp_path / "source", source)
    model = infopt.optimize(folder, passes, backend="ort", calibration=texts_of(*[40] * 60))
    assert model._artifact.manifest.report.parameters < sum(x.numel() for x in source.parameters()) - 64 * 64 - 2000
    assert cosines(model, source).min() > 0.995


def test_passes_for_decoding_are_refused_before_calibration(embedder, no_calibration):
    for passes in ("draft-heads", "compress-kv", "sparsify"):
        with pytest.raises(UsageError, match="for models that generate"):
            infopt.optimize(embedder.with_name("source"), passes)


def test_auto_keeps_its_budget_and_the_report_says_so(embedder, tmp_path):
    passes = "auto:min-agreement=0.995:exclude=prune-mlp+prune-heads"
    model = infopt.optimize(embedder.with_name("source"), passes, backend="ort", calibration=texts_of(*[30] * 200))
    assert record(model)["agreement"] >= 0.995 and cosines(model, encoder_model()).mean() > 0.99
    model.save(tmp_path / "out")
    report = json.loads((tmp_path / "out/report.json").read_bytes())
    assert report["rows"][0]["agreement"] == pytest.approx(1) and report["rows"][-1]["texts_per_second"] > 0
    assert min(row["agreement"] for row in report["tried"]) < 0.995
    assert "cosine" in (tmp_path / "out/report.html").read_text("utf-8").lower()


@pytest.mark.parametrize("form", ["genai", "standard"])
def test_an_export_takes_a_padded_batch(embedder, reranker, form, tmp_path):
    def exported(artifact, tokens):
        infopt.export(artifact, tmp_path / artifact.name, format=form)
        session = onnxruntime.InferenceSession(tmp_path / artifact.name / "model.onnx")
        return session.run(None, {each.name: tokens[each.name] for each in session.get_inputs()})[0]

    tokenizer, texts = encoder_tokenizer(), TEXTS[::9]
    found = exported(embedder, tokenizer(texts, padding=True, return_tensors="np"))
    assert_close(found, mean_embeddings(encoder_model(), texts))
    found = exported(reranker, tokenizer([["w1", text] for text in texts], padding=True, return_tensors="np"))
    assert_close(found[:, 0], source_scores(encoder_model(labels=1), tokenizer, "w1", texts), 1e-3)
