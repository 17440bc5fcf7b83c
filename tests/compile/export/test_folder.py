"""What an export writes, and what it will not replace."""

import json

import pytest
from transformers import AutoTokenizer

import infopt
from infopt.errors import UsageError
from tests.tiny import tiny_model, tiny_tokenizer


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_exporting_again_gives_the_same_files_and_leaves_none_of_another_format(artifact, tmp_path):
    assert infopt.export(artifact, tmp_path) == []
    first = contents(tmp_path)
    for form in ("genai", "web", "genai"):
        infopt.export(artifact, tmp_path, format=form)
    assert contents(tmp_path) == first


def test_transformers_reads_the_tokenizer(artifact, tmp_path):
    infopt.export(artifact, tmp_path, format="web")
    ours, original, chat = AutoTokenizer.from_pretrained(tmp_path), tiny_tokenizer(), [{"role": "user", "content": "é"}]
    assert ours.apply_chat_template(chat) == original.apply_chat_template(chat)


def test_sampling_defaults_are_carried_or_named(tmp_path):
    source = tiny_model(num_hidden_layers=1)
    source.generation_config.update(do_sample=True, temperature=0.6, top_p=0.9, min_p=0.1, eos_token_id=[2, 7])
    infopt.optimize(source, "none", backend="ort").save(tmp_path / "artifact")
    assert "no min_p" in infopt.export(tmp_path / "artifact", tmp_path / "out")[0]
    config = json.loads((tmp_path / "out/genai_config.json").read_text())
    assert config["model"]["eos_token_id"] == [2, 7]
    assert config["search"].items() >= {"do_sample": True, "temperature": 0.6, "top_p": 0.9}.items()


def test_nothing_of_the_users_is_lost(artifact, tmp_path):
    infopt.export(artifact, out := tmp_path / "out")
    (out / "genai_config.json").write_text("edited")
    with pytest.raises(UsageError, match=r"edited files: genai_config\.json"):
        infopt.export(artifact, out)
    infopt.export(artifact, out, force=True)
    (out / "notes.txt").write_text("mine")
    before = contents(tmp_path)
    for path, message in ((out, "would lose: notes.txt"), (tmp_path, "not an export"), (out / "notes.txt", "not an")):
        with pytest.raises(UsageError, match=message):
            infopt.export(artifact, path, force=True)
    assert contents(tmp_path) == before


def test_mistakes(artifact, tmp_path):
    with pytest.raises(UsageError, match="Did you mean 'genai'"):
        infopt.export(artifact, tmp_path, format="gen-ai")
    with pytest.raises(UsageError, match="outside the artifact"):
        infopt.export(artifact, artifact / "onnx")
    with pytest.raises(infopt.InfoptError, match="not an artifact"):
        infopt.export(tmp_path, tmp_path / "out")
