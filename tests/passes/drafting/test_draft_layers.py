import pytest
import torch

import infopt
from infopt.artifact.programs import read_program
from infopt.errors import UsageError
from infopt.runtime.executor import Span
from infopt.runtime.speculation.layers import LAYERS, Layers
from tests.conftest import BACKENDS, record
from tests.tiny import DATA, assert_close, random_ids, source_greedy, source_logits, tiny_model

IDS = random_ids(12)


@pytest.fixture(scope="module")
def source():
    """Two sublayers add the same to every token, so a draft that keeps their means is exact without them."""
    source = tiny_model(attention_bias=True, mlp_bias=True, tie_word_embeddings=False)
    for linear in (source.model.layers[1].self_attn.o_proj, source.model.layers[2].mlp.down_proj):
        linear.weight.zero_()
        linear.bias.normal_(0, 3)
    return source


@pytest.fixture(scope="module")
def folder(source, tmp_path_factory):
    model = infopt.optimize(source, "draft-layers:ratio=0.25", calibration=DATA)
    assert record(model)["skipped"] == ["1.attn", "2.mlp"]
    assert model._artifact.manifest.report.parameters < source.num_parameters() + 300
    model.save(folder := tmp_path_factory.mktemp("layers"))
    return folder


@pytest.mark.parametrize("backend", BACKENDS)
def test_guesses_follow_any_path_over_the_models_cache(backend, source, folder):
    executor = infopt.load(folder, backend=backend)._executor
    executor.step([Span(3, IDS[:-1])])
    (drafter := Layers(executor)).begin(IDS, None, 3)
    for path in [(), (5,), (5, 6), (7,), (5, 6, 8), (5, 6, 8), (5, 9)]:
        expected = source_logits(source, [*IDS, *path])[-1].argsort()[::-1][:4]
        assert [token for token, _ in drafter.propose(path)] == expected.tolist()


@pytest.mark.usefixtures("cheap_steps")
@pytest.mark.parametrize("backend", BACKENDS)
def test_output_is_the_sources_in_fewer_steps(backend, source, folder):
    out = infopt.load(folder, backend=backend).generate(IDS, 40, ignore_eos=True)
    assert out.token_ids == source_greedy(source, IDS, 40)
    assert out.stats.steps < 20 and out.stats.drafting.accepted["layers"] > 15


def test_means_stand_in_for_parallel_branches_of_the_first_layer(tmp_path):
    source = tiny_model("gpt_neox")
    for linear in (source.gpt_neox.layers[0].attention.dense, source.gpt_neox.layers[0].mlp.dense_4h_to_h):
        linear.weight.zero_()
        linear.bias.normal_()
    infopt.optimize(source, "draft-layers:ratio=0.25", backend="ort", calibration=DATA).save(tmp_path)
    assert_close(read_program(tmp_path).run(torch.tensor(IDS), graph=LAYERS)[1], source_logits(source, IDS))


@pytest.mark.usefixtures("cheap_steps")
def test_poor_drafts_leave_nothing_in_the_cache(llama):
    out = infopt.optimize(llama, "draft-layers:ratio=0.6", calibration=DATA).generate(IDS, 244, ignore_eos=True)
    assert out.token_ids[:60] == source_greedy(llama, IDS, 60)
    assert out.finish_reason == "length" and out.stats.drafting.proposed["layers"] > 5


@pytest.mark.usefixtures("no_calibration")
def test_it_is_added_once_and_at_a_ratio_that_can_be_met(folder, artifact):
    with pytest.raises(UsageError, match="has been through 'draft-layers'"):
        infopt.optimize(folder, "draft-layers")
    with pytest.raises(UsageError, match="It can skip 1 to 7"):
        infopt.optimize(artifact, "draft-layers:ratio=0.99")
