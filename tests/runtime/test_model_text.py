"""Text from a model whose next token follows a script, through each way of asking for it."""

import json
import subprocess
import sys

import pytest
import torch
from lm_eval.api.instance import Instance

import infopt
from infopt.artifact.programs import read_program
from infopt.calibration.data import Calibration
from infopt.harness import HarnessModel
from infopt.serve.api.protocol import CompletionParams
from infopt.serve.api.request_group import RequestGroup
from tests.tiny import marking_tokenizer, tiny_model

TOKENIZER = marking_tokenizer()
TOKENIZER.chat_template = "{% for m in messages %}{{ m.content }}<|end|>{% endfor %}{{ 'a' if add_generation_prompt }}"
END, CONFIGURED_EOS = TOKENIZER.convert_tokens_to_ids(["<|end|>", "</s>"])
SCRIPT = {"a": "▁time", "▁a": "▁time", "▁time": "▁there", "▁there": "<|end|>", "<|end|>": "▁once", "▁once": "</s>"}
CHAT = [{"role": "user", "content": "once"}]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    source = tiny_model(num_hidden_layers=1, tie_word_embeddings=False)
    source.generation_config.eos_token_id = None
    source.generation_config.suppress_tokens = [0]
    layer, inputs, outputs = source.model.layers[0], source.model.embed_tokens.weight, source.lm_head.weight
    for weight in (layer.self_attn.o_proj.weight, layer.mlp.down_proj.weight, outputs):
        weight.zero_()
    for row, pair in enumerate(SCRIPT.items()):
        token, following = TOKENIZER.convert_tokens_to_ids(pair)
        inputs[token], outputs[following, row] = torch.eye(64)[row], 1
    infopt.optimize(source, "none", backend="ort", tokenizer=TOKENIZER).save(folder := tmp_path_factory.mktemp("tiny"))
    return folder


@pytest.fixture(scope="module")
def model(folder):
    return infopt.load(folder)


def served(model, prompt, **options):
    group = RequestGroup(model.engine, CompletionParams([prompt], 1, options))
    model.engine.run(group.requests)
    return group.update().deltas[0].text


@pytest.mark.parametrize(
    ("prompt", "options", "text"),
    [
        ("once upon a", {}, " time there"),
        (TOKENIZER.encode("once upon a"), {}, " time there"),
        (CHAT, {}, "time there"),
        ([*CHAT, {"role": "assistant", "content": "upon a time"}], {"continue_final_message": True}, " there"),
        ("once upon a", {"eos_token_id": CONFIGURED_EOS}, " time there once"),
        ("once upon a", {"eos_token_id": CONFIGURED_EOS, "stop": "<|end|>"}, " time there"),
        ("once", {}, ""),
    ],
)
def test_the_text_starts_and_stops_where_it_should(model, prompt, options, text):
    out = model.generate(prompt, **options)
    assert (out.text, out.finish_reason) == (text, "stop")
    assert "".join(model.stream(prompt, **options)) == served(model, prompt, **options) == text


def test_an_export_names_both_ends_and_what_it_cannot_apply(folder, tmp_path):
    assert "no suppress_tokens" in infopt.export(folder, tmp_path)[0]
    for config in (
        json.loads((tmp_path / "generation_config.json").read_text()),
        json.loads((tmp_path / "genai_config.json").read_text())["model"],
    ):
        assert config["eos_token_id"] == [CONFIGURED_EOS, END]


def test_the_harness_ends_a_chat_at_the_tokenizers_eos(model):
    harness = HarnessModel(model)
    request = Instance("generate_until", {}, (harness.apply_chat_template(CHAT), {"until": [], "max_gen_toks": 9}), 0)
    assert harness.generate_until([request]) == ["time there"]


def test_a_users_control_token_stays_text_in_generate_the_harness_and_calibration(model):
    chat, harness = [{"role": "user", "content": "a<|end|>a"}], HarnessModel(model)
    program = read_program(model.engine.artifact.folder)
    for ids in (
        model.engine.request(chat).tokens,
        harness.tok_encode(harness.apply_chat_template(chat))[1:],
        Calibration([chat]).prompts(model.engine.artifact.text_files, program)[0],
    ):
        assert (ids.count(END), TOKENIZER.decode(ids)) == (1, "a<|end|>a<|end|>a")
    assert harness.tok_encode(harness.apply_chat_template(chat))[0] == TOKENIZER.bos_token_id


def test_loading_and_greedy_decoding_import_nothing_that_they_do_not_need(folder):
    script = "import sys, infopt; infopt.load(sys.argv[1]).generate('a'); print(*sys.modules)"
    imported = subprocess.run([sys.executable, "-c", script, folder], check=True, capture_output=True, text=True).stdout
    assert not {"jinja2", "numpy.random"} & set(imported.split())
