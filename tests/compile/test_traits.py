"""A model with each trait of the dense families, through all that must work for any model."""

import pytest
import torch

import infopt
from infopt.artifact.programs import read_program
from infopt.ir import sublayers
from tests.compile.export.sessions import FORMATS, exported, run
from tests.conftest import BACKENDS
from tests.tiny import DATA, TRAITS, assert_close, random_ids, relative_error, source_greedy, source_logits, tiny_model

PROMPT = random_ids(26)

pytestmark = pytest.mark.usefixtures("cheap_steps")


@pytest.fixture(scope="module", params=TRAITS)
def source(request):
    family, settings = TRAITS[request.param]
    return tiny_model(family, **settings, tie_word_embeddings=False)


@pytest.fixture(scope="module")
def folder(source, tmp_path_factory):
    infopt.optimize(source, "none", backend="ort").save(folder := tmp_path_factory.mktemp("trait") / "artifact")
    return folder


@pytest.mark.parametrize("backend", BACKENDS)
def test_logits_drafts_batches_and_prefixes_match_the_source(source, folder, backend):
    model, expected = infopt.load(folder, backend=backend, draft=folder), source_greedy(source, PROMPT, 14)
    assert_close(model.logits(PROMPT + expected), source_logits(source, PROMPT + expected), 1e-3)
    drafted = model.generate(PROMPT, 14, ignore_eos=True)
    assert drafted.token_ids == expected and drafted.stats.steps < 10
    prompts = [PROMPT + expected[:9], PROMPT[:3]]
    longer, short = model.generate_batch(prompts, 5, ignore_eos=True, speculate=False)
    assert longer.token_ids == expected[9:] and longer.stats.cached_tokens == len(prompts[0]) - 1
    assert short.token_ids == source_greedy(source, prompts[1], 5)


def test_exports_match_the_source(source, folder):
    for form in FORMATS:
        found = run(exported(folder, form), [PROMPT], [12, 1, 1, 11, 1])["logits"]
        assert_close(found[0], source_logits(source, PROMPT), 1e-3)


def test_sublayers_have_the_sources_numbers(folder):
    for each in sublayers(read_program(folder).main):
        assert all(f".{each.layer}." in linear.kwargs["weight"] for linear in each.linears)


def test_calibrated_quantization(source, folder, tmp_path):
    """A lost gain or a wrong basis would leave the logits unrelated to the source's."""
    model = infopt.optimize(folder, "quantize:bits=7.9:method=gptq", backend="ort", calibration=DATA[:6])
    model.save(tmp_path)
    expected = read_program(tmp_path).run(torch.tensor(PROMPT))[1]
    assert relative_error(expected, source_logits(source, PROMPT)) < 0.1
    assert relative_error(model.logits(PROMPT), expected) < 0.15
