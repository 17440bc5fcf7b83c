"""Exported graphs, in a plain session, against Hugging Face and the program."""

import numpy as np
import onnxruntime
import pytest
import torch
from infopt.passes.drafting import draft_heads

import infopt
from infopt.artifact.programs import read_program
from tests.compile.export.sessions import FORMATS, exported, run
from tests.conftest import counted_clock
from tests.tiny import DATA, assert_close, random_ids, relative_error, source_logits, tiny_model


@pytest.mark.parametrize(
    ("family", "sizes"),
    [
        *((family, {}) for family in ("gemma2", "gemma3_text", "qwen3", "phi", "gpt2", "opt")),
        ("mistral", {"hidden_size": 200, "num_key_value_heads": 1, "tie_word_embeddings": True}),
    ],
)
def test_float_exports_match_hugging_face(family, sizes, tmp_path):
    source, ids = tiny_model(family, **sizes), random_ids(30)
    infopt.optimize(source, "none", backend="ort").save(tmp_path / "artifact")
    for form in FORMATS:
        found = run(exported(tmp_path / "artifact", form), [ids], [12, 1, 1, 15, 1])["logits"]
        assert_close(found[0], source_logits(source, ids))


@pytest.mark.parametrize("bits", [3, 4, 6, 8])
def test_every_width_at_odd_sizes(bits, tmp_path):
    sizes = {"hidden_size": 72, "intermediate_size": 77, "vocab_size": 301, "tie_word_embeddings": bits > 4}
    source, ids = tiny_model(num_hidden_layers=1, initializer_range=0.05, **sizes), random_ids(9)
    passes = f"quantize:bits={bits}:table_bits={bits}:method=rtn"
    infopt.optimize(source, passes, backend="ort").save(tmp_path / "artifact")
    expected = read_program(tmp_path / "artifact").run(torch.tensor(ids))[1]
    for form in FORMATS:
        assert relative_error(run(exported(tmp_path / "artifact", form), [ids], [8, 1])["logits"][0], expected) < 0.03


def test_the_standard_graph_takes_a_batch_that_is_padded_on_the_left(tmp_path):
    source, long, short = tiny_model("qwen2"), random_ids(20), random_ids(14, 1)
    infopt.optimize(source, "none", backend="ort").save(tmp_path / "artifact")
    mask = [[1] * 20, [0] * 6 + [1] * 14]
    found = run(exported(tmp_path / "artifact", "standard"), [long, [0] * 6 + short], [18, 1, 1], mask)["logits"]
    assert_close(found[0], source_logits(source, long))
    assert_close(found[1, 6:], source_logits(source, short))


def test_single_tokens_after_the_prompt_are_sparse(llama, tmp_path):
    infopt.optimize(llama, "sparsify:allocate=false", backend="ort", calibration=DATA).save(tmp_path / "artifact")
    expected = read_program(tmp_path / "artifact").run(torch.tensor(ids := random_ids(8)), prompt=5)[1]
    assert relative_error(source_logits(llama, ids)[5:], expected[5:]) > 0.1
    for form in FORMATS:
        assert_close(run(exported(tmp_path / "artifact", form), [ids], [5, 1, 1, 1])["logits"][0], expected)


def test_the_draft_head_is_a_second_graph_and_what_stays_behind_is_named(tmp_path):
    source, ids = tiny_model(num_hidden_layers=2), random_ids(7)
    with counted_clock(draft_heads, draft_heads.corpus, draft_heads.training):
        passes = "quantize:bits=5:method=rtn,draft-heads:minutes=0.05:vocabulary=250,draft-layers"
        infopt.optimize(source, passes, backend="ort", calibration=DATA[:4]).save(tmp_path / "artifact")
    program = read_program(tmp_path / "artifact")
    for form in FORMATS:
        states = run(path := exported(tmp_path / "artifact", form), [ids[:-1]], [6])["hidden_states"]
        assert relative_error(states[0], program.run(torch.tensor(ids[:-1]))[0]) < 0.15
        head = onnxruntime.InferenceSession(path.with_name("draft_head.onnx"))
        logits, hidden, tokens = head.run(None, {"input_ids": np.array([ids[1:]]), "last_hidden_states": states})
        expected = program.run(torch.tensor(ids[1:]), graph="head", states=torch.tensor(states[0]))
        assert max(map(relative_error, (hidden[0], logits[0]), expected)) < 0.05
        np.testing.assert_array_equal(tokens, program.draft_tables.vocabulary)
    notes = " ".join(infopt.export(tmp_path / "artifact", tmp_path / "genai"))
    assert all(each in notes for each in ("no 5-bit", "phrase table", "'layers' is left out", "no tokenizer"))
