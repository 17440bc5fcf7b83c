import json

import numpy as np
import onnx_ir
import pytest
import torch
from infopt.passes import Quantize

import infopt
from infopt.artifact.programs import read_program
from infopt.ir import head, ops
from infopt.ir.outline import Outline
from infopt.ir.weights import FloatWeight
from infopt.ir.weights.rounding import round_to_nearest
from infopt.runtime.executor import Span
from tests.conftest import BACKENDS
from tests.tiny import DATA, random_ids, tiny_model, tiny_tokenizer

VOCABULARY = 8203


def source(family="llama", **given):
    return tiny_model(family, vocab_size=VOCABULARY, num_hidden_layers=1, **given)


@pytest.fixture(scope="module", params=["llama", "gemma2"], ids=["untied", "tied and capped"])
def folder(request, tmp_path_factory):
    model = source(request.param, tie_word_embeddings=request.param == "gemma2")
    infopt.optimize(model, "quantize:bits=4", calibration=DATA).save(path := tmp_path_factory.mktemp("two-stage"))
    return path


def test_the_definition_is_exact_for_the_best_outputs_and_coarse_elsewhere():
    generator = torch.Generator().manual_seed(0)
    table, x = torch.randn(1500, 64, generator=generator), torch.randn(3, 64, generator=generator)
    weight, screen = (round_to_nearest(FloatWeight(table), bits, 32) for bits in (8, 3))
    exact, coarse = ((x @ each.dense().T).numpy() for each in (weight, screen))
    expected = coarse.copy()
    for row in range(3):
        best = np.argpartition(coarse[row], -64)[-64:]
        expected[row, best] = exact[row, best]
    np.testing.assert_allclose(ops.two_stage_linear(x, weight=weight, screen=screen), expected, atol=1e-4)


@pytest.mark.parametrize("backend", BACKENDS)
def test_the_likeliest_tokens_are_scored_with_the_full_table(folder, backend):
    result = infopt.load(folder, backend=backend).engine.executor.step([Span(0, random_ids(9), range(9))])
    exact = np.stack([result.exact_logits(hidden) for hidden in result.hidden])
    best = np.argsort(-exact)[:, :10]
    assert np.take_along_axis(result.logits - exact, best, 1).std() < 0.01 * exact.std()

    expected = read_program(folder).run(torch.tensor(random_ids(9)))[1].numpy()
    assert (result.logits - expected).std() < 0.04 * expected.std() < (exact - expected).std()


def test_a_token_has_the_same_logits_in_a_step_of_any_size(folder):
    executor, ids = infopt.load(folder).engine.executor, random_ids(6)
    together = executor.step([Span(0, ids, range(6))]).logits
    assert np.array_equal(together, np.concatenate([executor.step([Span(1, [token])]).logits for token in ids]))


@pytest.mark.parametrize("form", ["genai", "standard"])
def test_only_the_export_for_genai_keeps_both_stages(folder, form, tmp_path):
    notes = infopt.export(folder, tmp_path, format=form)
    assert any("two-stage head is left out" in note for note in notes) == (form != "genai")
    kinds = {node.op_type for node in onnx_ir.load(tmp_path / "model.onnx").graph}
    assert ("ScatterElements" in kinds) == (form == "genai")


def test_under_a_grammar_the_allowed_tokens_are_scored_with_the_full_table(tmp_path):
    infopt.optimize(source(), "quantize:bits=4:screen_bits=3", tokenizer=tiny_tokenizer(), calibration=DATA).save(
        tmp_path
    )
    model, ids = infopt.load(tmp_path), random_ids(5)
    out = model.generate(ids, 1, regex="[a-z]", logprobs=0, temperature=0)
    result, (token,) = model.engine.executor.step([Span(9, ids)]), out.token_ids
    coarse, exact = (torch.tensor(x).log_softmax(0) for x in (result.logits[0], result.exact_logits(result.hidden[0])))
    assert out.logprobs[0].logprob == pytest.approx(float(exact[token]), abs=1e-4)
    assert abs(coarse[token] - exact[token]) > 1e-3


def test_the_report_counts_the_screen_as_read_but_not_as_parameters(folder):
    program, report = read_program(folder), json.loads((folder / "infopt.json").read_text())["report"]
    table, screen = (program.resolve(head(program.main))[slot] for slot in ("weight", "screen"))
    assert report["bytes_per_step"] < program.size - 0.85 * table.nbytes
    assert report["parameters"] == sum(np.prod(x.shape) for x in program.weights.values() if x is not screen)
    assert ("head", screen.encoding) in Outline.of(program).weights


@pytest.mark.parametrize(
    ("options", "bits"),
    [({}, 0), ({"bits": 4}, 4), ({"bits": 6}, 0), ({"bits": 4, "method": "rtn"}, 0), ({"bits": 4, "table_bits": 4}, 0)],
)
def test_the_default(options, bits):
    assert Quantize(**options).screen_bits == bits


def test_it_needs_calibration():
    with pytest.raises(infopt.InfoptError, match="needs method=gptq"):
        Quantize(bits=4, method="rtn", screen_bits=4)


@pytest.mark.parametrize(("family", "options"), [("phi", ""), ("llama", ":exclude=head"), ("llama", ":screen_bits=0")])
def test_a_head_with_a_bias_or_in_float_stays_as_it_is(family, options, tmp_path):
    infopt.optimize(source(family), f"quantize:bits=4{options}", backend="ort", calibration=DATA).save(tmp_path)
    assert head(read_program(tmp_path).main).target is ops.linear
