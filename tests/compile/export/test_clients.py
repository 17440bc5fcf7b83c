"""Real clients generate from pruned and quantized exports, and must agree with infopt."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

import infopt
from tests.tiny import DATA, random_ids, tiny_model, tiny_tokenizer

WEB = Path(__file__).parents[3] / "examples/web"
needs_node = pytest.mark.skipif(not (WEB / "node_modules").is_dir(), reason="examples/web is not installed")
QUESTION = "What is the capital of France?"


def output(*words):
    result = subprocess.run(list(map(str, words)), capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


def generate(client, folder, prompt, count):
    return json.loads(
        output(sys.executable, Path(__file__).with_name("clients.py"), client, folder, json.dumps(prompt), count)
    )


def assert_greedy(model, prompt, tokens):
    """Each is infopt's choice after the ones before it, or lies within rounding of that."""
    logits = model.logits(prompt + tokens[:-1], last=len(tokens))
    gaps = (logits.max(1) - logits[range(len(tokens)), tokens]) / logits.std()
    assert gaps.max() < 0.15 and (gaps == 0).mean() > 0.8


@pytest.fixture(scope="module")
def pruned(tmp_path_factory):
    """Its layers differ in their heads, one has no attention, and one has a window."""
    source = tiny_model("qwen2", num_attention_heads=8, num_key_value_heads=4, head_dim=16, initializer_range=0.1)
    source.generation_config.eos_token_id = 299
    passes = "skip-layers:layers=2.attn,prune-heads:ratio=0.4,prune-mlp:ratio=0.3,quantize:bits=4"
    model = infopt.optimize(source, passes, backend="ort", calibration=DATA, tokenizer=tiny_tokenizer())
    model.save(folder := tmp_path_factory.mktemp("pruned"))
    layers = json.loads((folder / "build/ort/plan.json").read_text())["graphs"]["main"]["layers"]
    assert len(layers) == 3 and len({layer["kv_heads"] for layer in layers.values()}) > 1
    return folder


@pytest.mark.parametrize(("client", "form"), [("genai", "genai"), ("loop", "genai"), ("loop", "standard")])
def test_python_clients(pruned, client, form, tmp_path):
    infopt.export(pruned, tmp_path, format=form)
    tokens = generate(client, tmp_path, prompt := random_ids(12), 24)
    assert len(tokens) == 24
    assert_greedy(infopt.load(pruned), prompt, tokens)


@needs_node
def test_transformers_js(pruned, tmp_path):
    infopt.export(pruned, tmp_path, format="web")
    assert (tmp_path / "onnx/model_q4.onnx").is_file()
    expected = infopt.load(pruned).generate([{"role": "user", "content": "Hi"}], 12).text
    assert len(expected) > 8 and output("node", WEB / "generate.js", tmp_path, "Hi", 12) == f"{expected}\n"


@pytest.mark.hub
def test_a_real_model_with_the_clients_own_tokenizers(tmp_path):
    model = infopt.optimize("HuggingFaceTB/SmolLM2-135M-Instruct", backend="ort")
    model.save(tmp_path / "artifact")
    expected = model.generate([{"role": "user", "content": QUESTION}], 7)
    infopt.export(tmp_path / "artifact", tmp_path / "out")
    assert generate("genai", tmp_path / "out", QUESTION, 7) == expected.token_ids
    if (WEB / "node_modules").is_dir():
        infopt.export(tmp_path / "artifact", tmp_path / "out", format="web")
        assert output("node", WEB / "generate.js", tmp_path / "out", QUESTION, 7).strip() == expected.text
