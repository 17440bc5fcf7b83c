import json

import numpy as np
import pytest

import infopt
from infopt.cli import encoding
from infopt.errors import UsageError
from infopt.serve.bulk.embeddings import BLOCK_TEXTS
from tests.tiny_encoders import texts_of

TEXTS = texts_of(*[4] * (2 * BLOCK_TEXTS + 9))


def test_an_interrupted_job_resumes_and_a_finished_one_is_kept(cli, embedder, tmp_path, monkeypatch):
    (source := tmp_path / "in.txt").write_text("\r\n".join(TEXTS), "utf-8-sig")
    words, embed_block = ("embed", embedder, source, "-o", out := tmp_path / "out.npy", "--json"), encoding.embed_block
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(encoding, "embed_block", lambda *given: embed_block(*given) if given[1][0] == TEXTS[0] else 1 / 0)
        cli(*words)
    with next(tmp_path.glob(".*.partial")).open("ab") as file:
        file.write(b"half a row")
    assert not out.exists() and json.loads(cli(*words).out)["resumed"] == BLOCK_TEXTS
    assert np.array_equal(np.load(out), infopt.load(embedder).embed(TEXTS))
    assert json.loads(cli(*words).out)["resumed"] == len(TEXTS)
    with pytest.raises(UsageError, match="--force"):
        cli(*words, "--prompt-name", "query")
    cli(*words, "--prompt-name", "query", "--force")
    assert np.array_equal(np.load(out)[0], infopt.load(embedder).embed(f"query {TEXTS[0]}"))


def test_rerank_prints_the_best_documents_first(cli, reranker, tmp_path):
    (source := tmp_path / "in.jsonl").write_text("\n".join(json.dumps({"text": text}) for text in TEXTS[:9]))
    scores = infopt.load(reranker).rerank("w1", TEXTS[:9])
    lines = cli("rerank", reranker, "w1", source, "--top", 3).out.splitlines()
    assert [line.split("\t")[1:] for line in lines] == [[str(x), TEXTS[x]] for x in np.argsort(-scores)[:3]]


def test_bench_and_eval_measure_an_encoder(cli, embedder, tmp_path):
    (source := tmp_path / "in.txt").write_text("\n".join(TEXTS[:20]))
    assert json.loads(cli("eval", embedder, "--text", source, "--json").out)["least"] == pytest.approx(1)
    assert json.loads(cli("bench", embedder, "--prompt-tokens", 8, "--json").out)["texts_per_second"] > 0


def test_a_command_for_another_kind_of_model_names_the_right_one(cli, embedder, artifact, tmp_path):
    (source := tmp_path / "in.txt").write_text("w1")
    with pytest.raises(UsageError, match="infopt embed"):
        cli("run", embedder, "w1")
    with pytest.raises(UsageError, match="infopt run"):
        cli("embed", artifact, source, "-o", tmp_path / "out.npy")
