"""The Hub is played by its local cache, with the network off."""

import io
import json
import shutil
from pathlib import PureWindowsPath

import pytest
import sentencepiece
import torch
from huggingface_hub import constants

import infopt
from infopt.capture import capture
from infopt.capture.sources.checkpoint import folder_or_hub_id
from infopt.capture.sources.loading import find_source, load_source
from infopt.errors import UsageError
from infopt.runtime.decoding.text import Tokenizer
from tests.conftest import BACKENDS
from tests.tiny import assert_close, random_ids, source_logits, tiny_model, tiny_tokenizer

NAME, OLD, NEW = "someone/tiny", "a" * 40, "b" * 40


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Two commits that differ in config, weights and tokenizer. The tag v1 names the older."""
    repository, models = tmp_path / "hub/models--someone--tiny", {}
    (repository / "refs").mkdir(parents=True)
    for layers, (ref, commit) in enumerate({"v1": OLD, "main": NEW}.items(), 1):
        models[commit], tokenizer = tiny_model(seed=layers, num_hidden_layers=layers), tiny_tokenizer()
        tokenizer.chat_template = ref
        for part in (models[commit], tokenizer):
            part.save_pretrained(repository / "snapshots" / commit)
        (repository / "refs" / ref).write_text(commit)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    return models


def test_a_hub_id_is_recorded_with_its_commit(hub):
    source = load_source(find_source(NAME)).source
    assert (source.name, source.revision) == (NAME, NEW)


def test_a_revision_picks_the_config_weights_tokenizer_and_reference(hub):
    model, ids = infopt.optimize(NAME, "none", revision="v1", backend="ort"), random_ids(9)
    assert_close(model.logits(ids), source_logits(hub[OLD], ids))
    assert (model._artifact.manifest.source.revision, model._artifact.text_files.chat_template) == (OLD, "v1")
    quality = infopt.evaluate(model, "Some words to score. " * 3)
    assert quality.kl_mean < 1e-6 and quality.reference.startswith(f"{NAME}@{OLD}")


def test_a_revision_that_cannot_apply_is_refused(hub, llama, source_folder):
    for source, cause in ((NAME, "revision 'v9'"), (source_folder, "is a folder"), (llama, "must be a Hub id")):
        with pytest.raises(UsageError, match=cause):
            infopt.optimize(source, revision="v9")


@pytest.mark.hub
def test_the_real_hub_gives_a_commit_and_the_size_of_a_download_that_is_not_made(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    checkpoint = find_source("HuggingFaceTB/SmolLM2-135M-Instruct")
    assert len(checkpoint.commit) == 40 and checkpoint.download().size == pytest.approx(2 * 134.5e6, rel=0.01)
    assert not [*tmp_path.rglob("*.safetensors")]


def test_a_hub_id_keeps_its_slash_on_windows():
    assert str(PureWindowsPath(NAME)) != NAME == folder_or_hub_id(PureWindowsPath(NAME)) == folder_or_hub_id(NAME)


def test_a_sentencepiece_model_alone_is_a_tokenizer(source_folder, tmp_path):
    lines, file = [f"the quick brown fox number {number} jumps over a lazy dog" for number in range(50)], io.BytesIO()
    llama_like = {"model_type": "bpe", "byte_fallback": True, "normalization_rule_name": "identity"}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(lines), model_writer=file, vocab_size=300, minloglevel=2, **llama_like
    )
    shutil.copytree(source_folder, folder := tmp_path / "source", ignore=shutil.ignore_patterns("token*", "chat*"))
    (folder / "tokenizer.model").write_bytes(file.getvalue())
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "LlamaTokenizer"}))
    tokenizer, text = Tokenizer(load_source(find_source(folder)).text), "the lazy fox jumps über 12"
    assert tokenizer.encode(text, False) == sentencepiece.SentencePieceProcessor(model_proto=file.getvalue()).encode(
        text
    )


def test_a_float64_checkpoint_compiles(tmp_path):
    source, ids = tiny_model(num_hidden_layers=1).double(), random_ids(20)
    source.save_pretrained(tmp_path / "source")
    infopt.optimize(tmp_path / "source", "none").save(tmp_path / "out")
    for backend in BACKENDS:
        assert_close(infopt.load(tmp_path / "out", backend=backend).logits(ids), source_logits(source, ids))


@pytest.mark.parametrize("family", ["gemma", "gpt2"])
def test_float64_in_memory_becomes_float32(family):
    source, ids = tiny_model(family, num_hidden_layers=1).double(), random_ids(20)
    program = capture(source)
    assert {weight.format for weight in program.weights.values()} == {"float32"} and source.dtype == torch.float64
    assert_close(program.run(torch.tensor(ids))[1], source_logits(source, ids))
