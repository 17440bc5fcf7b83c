"""The oracles are transformers' `MtpModel`, and the definitions in `foreign_heads.py`."""

import json

import pytest
import torch
from infopt.passes.drafting.draft_heads import imported

import infopt
from infopt.artifact.folder import read_draft_tables
from infopt.artifact.programs import read_program
from infopt.errors import UsageError
from infopt.ir import QuantizedWeight
from infopt.runtime.executor import Span
from infopt.runtime.speculation.eagle import EAGLE, Eagle
from infopt.runtime.speculation.medusa import graph_name
from tests.conftest import BACKENDS, record
from tests.passes.drafting.foreign_heads import Eagle3, medusa, with_mtp
from tests.tiny import DATA, random_ids, relative_error, tiny_model, tiny_of

IDS = random_ids(70)
TAPS = (2, 3, 4)


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


@pytest.fixture(scope="module")
def source():
    return tiny_model(num_hidden_layers=7, initializer_range=0.1, tie_word_embeddings=True)


def compiled(source, head, folder, before="", exact=False):
    """If it is `exact`, the head stays in float."""
    with pytest.MonkeyPatch.context() as patch:
        if exact:
            patch.setattr(imported, "fit", lambda *_: 1.0)
        infopt.optimize(source, f"{before}draft-heads:from={head}", backend="ort", calibration=DATA).save(folder)
    return folder


def chain_logits(folder, backend="ort"):
    """The head's, for each token of `IDS` with the next, and the tokens that they stand for."""
    executor = infopt.load(folder, backend=backend).engine.executor
    features = executor.step([Span(0, IDS, ())]).features
    result = executor.step([Span(0, IDS[1:], range(69), states=features[:-1], rewinds=70)], graph=EAGLE)
    assert executor.length(0) == 70
    return result.logits, torch.tensor(read_draft_tables(folder).vocabulary).long()


def eagle_logits(source, head, layers=TAPS):
    return head(head.features(source, IDS, layers)[:-1], source.model.embed_tokens(torch.tensor(IDS[1:])))[1]


@pytest.fixture(scope="module")
def exact_eagle(source, tmp_path_factory):
    folder = tmp_path_factory.mktemp("eagle")
    return compiled(source, Eagle3().save(folder / "head"), folder / "out", exact=True)


@pytest.mark.parametrize("backend", BACKENDS)
def test_eagle_matches_its_definition(source, exact_eagle, backend):
    found, tokens = chain_logits(exact_eagle, backend)
    assert sorted(tokens.tolist()) == list(range(5, 205, 2))
    assert relative_error(found, eagle_logits(source, Eagle3())[:, (tokens - 5) // 2]) < 1e-4


@pytest.mark.parametrize(
    "config",
    [
        {"eagle_aux_hidden_state_layer_ids": [1, 2, 6]},
        {"eagle_config": {"eagle_aux_hidden_state_layer_ids": [0, 1, 5]}},
    ],
)
def test_eagle_reads_the_layers_that_its_config_names(source, config, tmp_path):
    head = Eagle3().save(tmp_path / "head", "pytorch_model.bin", **config)
    found, tokens = chain_logits(compiled(source, head, tmp_path / "out", exact=True))
    assert relative_error(found, eagle_logits(source, Eagle3(), (1, 2, 6))[:, (tokens - 5) // 2]) < 1e-4


def test_eagle_is_quantized_beside_a_quantized_model(source, tmp_path):
    folder = compiled(source, Eagle3().save(tmp_path / "head"), tmp_path / "out", "quantize:bits=8:method=gptq,")
    found, tokens = chain_logits(folder)
    assert relative_error(found, eagle_logits(source, Eagle3())[:, (tokens - 5) // 2]) < 0.25
    matrices = [x for name, x in read_program(folder).weights.items() if "draft_head" in name and len(x.shape) == 2]
    assert len(matrices) == 9
    assert all(isinstance(each, QuantizedWeight) for each in matrices)
    assert record(infopt.load(folder), 1)["kind"] == "EAGLE-3"


@pytest.mark.usefixtures("cheap_steps")
@pytest.mark.parametrize("backend", BACKENDS)
def test_each_draft_sees_the_whole_sequence_and_its_own_path(source, exact_eagle, backend, monkeypatch):
    """Through a long prompt, trees, a batch and a reused prefix."""
    head, depths, guess, propose = Eagle3(), [], Eagle._guess, Eagle.propose

    def checked(self, graph, span):
        state, proposals = guess(self, graph, span)
        path = span.tokens if span.rewinds == 0 else ()
        features = head.features(source, self._tokens[:-1], TAPS)
        for length in range(len(path) + 1):
            embedded = source.model.embed_tokens(torch.tensor([*self._tokens[1:], *path[:length]]))
            features = torch.cat([features, head(features, embedded)[0][-1:]])
        assert relative_error(state, features[-1:]) < 1e-3
        depths.append(len(path))
        return state, proposals

    def with_a_deep_path(self, path):
        proposals = propose(self, path)
        if not path:
            propose(self, (7, 9))
        return proposals

    monkeypatch.setattr(Eagle, "_guess", checked)
    monkeypatch.setattr(Eagle, "propose", with_a_deep_path)
    model, prompts = infopt.load(exact_eagle, backend=backend), [IDS, [1, 2, 3] * 4]
    plain = [model.generate(each, 12, ignore_eos=True, speculate=False).token_ids for each in prompts]
    model.reset()
    assert [each.token_ids for each in model.generate_batch(prompts, 12, ignore_eos=True)] == plain
    assert model.generate(IDS, 12, ignore_eos=True).token_ids == plain[0]
    assert {0, 1, 2} <= set(depths)


@pytest.mark.usefixtures("cheap_steps")
def test_draft_layers_can_be_added_beside_it(exact_eagle):
    model = infopt.optimize(exact_eagle, "draft-layers", backend="ort", calibration=DATA)
    fast, plain = (model.generate(IDS, 12, ignore_eos=True, speculate=each) for each in (True, False))
    assert fast.token_ids == plain.token_ids


def test_an_export_leaves_the_head_out(exact_eagle, tmp_path):
    assert any("'eagle' is left out" in note for note in infopt.export(exact_eagle, tmp_path / "out"))
    assert json.loads((tmp_path / "out/genai_config.json").read_text())["model"]["decoder"]["num_hidden_layers"] == 7


@pytest.mark.usefixtures("cheap_steps")
def test_medusa_matches_its_definition_and_drafts(source, tmp_path):
    heads = medusa(tmp_path / "head")
    model = infopt.load(folder := compiled(source, tmp_path / "head", tmp_path / "out", exact=True))
    hidden, tokens = source.model(torch.tensor([IDS])).last_hidden_state[0], read_draft_tables(folder).vocabulary
    for depth, head in enumerate(heads):
        found = read_program(folder).run(torch.tensor(IDS), graph=graph_name(depth), states=hidden)[1]
        assert relative_error(found, head(hidden)[:, tokens.tolist()]) < 1e-4

    model = infopt.load(compiled(source, tmp_path / "head", tmp_path / "rounded"))
    fast, plain = (model.generate(IDS, 30, ignore_eos=True, speculate=each) for each in (True, False))
    assert fast.token_ids == plain.token_ids
    assert fast.stats.drafting.proposed["medusa"]


def _after_the_last_layer(name):
    return "model.layers.2." + name.removeprefix("mtp_block.").replace("post_norm", "shared_head.norm")


def _under_mtp(name):
    outer = {"enorm": "pre_fc_norm_embedding", "hnorm": "pre_fc_norm_hidden", "eh_proj": "fc", "post_norm": "norm"}
    first, _, rest = name.partition(".")
    return f"mtp.{outer.get(first, 'layers.0')}.{rest}"


@pytest.mark.usefixtures("cheap_steps")
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("kind", "count", "names"),
    [
        ("delta rule", "mtp_num_hidden_layers", _under_mtp),
        ("groups and a shared expert", "num_mtp_layers", _after_the_last_layer),
    ],
    ids=["hybrid", "experts"],
)
def test_a_multi_token_layer_matches_transformers(kind, count, names, backend, tmp_path):
    source = tiny_of(kind, **{count: 1})
    mtp = with_mtp(source, tmp_path / "source", names)
    hidden = source.model(torch.tensor([IDS])).last_hidden_state[:, :-1]
    expected = source.lm_head(mtp.forward_layer(0, hidden, torch.arange(1, 70)[None], None, torch.tensor([IDS[1:]])))[0]
    if backend == "ort":
        found, tokens = chain_logits(compiled(tmp_path / "source", "model", tmp_path / "exact", exact=True))
        assert relative_error(found, expected[:, tokens]) < 1e-3
        return
    found, tokens = chain_logits(folder := compiled(tmp_path / "source", "model", tmp_path / "out"), backend)
    assert relative_error(found, expected[:, tokens]) < 0.35
    model = infopt.load(folder, backend=backend)
    fast, plain = (model.generate(IDS, 30, ignore_eos=True, speculate=each) for each in (True, False))
    assert fast.token_ids == plain.token_ids
    assert fast.stats.drafting.proposed["eagle"]


def _without(name):
    def save(folder):
        del (head := Eagle3()).midlayer._modules[name]
        head.save(folder)

    return save


@pytest.mark.usefixtures("no_calibration")
@pytest.mark.parametrize(
    ("save", "message"),
    [
        (lambda folder: medusa(folder, hidden=32), "another model: its hidden size is 32, and this model's is 64"),
        (lambda folder: medusa(folder, vocabulary=1000), "another model: its vocabulary is 1,000"),
        (lambda folder: Eagle3(hidden=32).save(folder), "another model: its hidden size is 32"),
        (lambda folder: Eagle3(vocabulary=1000).save(folder), "another model: its vocabulary is 1,000"),
        (lambda folder: Eagle3().save(folder, eagle_aux_hidden_state_layer_ids=[2, 16, 29]), "reads layer 16"),
        (_without("hidden_norm"), "EAGLE-1 or 2"),
        (_without("mlp"), "lacks the tensor mlp.gate_proj.weight"),
        (lambda folder: tiny_model().save_pretrained(folder), "neither an EAGLE-3 head nor a Medusa one"),
        (lambda folder: folder.mkdir(), "needs config.json"),
        (lambda folder: (Eagle3().save(folder) / "model.safetensors").write_text("?"), "Cannot read the draft head"),
    ],
)
def test_a_head_that_does_not_fit_is_refused_before_any_work(source, save, message, tmp_path):
    save(tmp_path / "head")
    with pytest.raises(UsageError, match=message):
        compiled(source, tmp_path / "head", tmp_path / "out", "quantize:bits=4,")


@pytest.mark.usefixtures("no_calibration")
def test_a_model_without_its_own_layer_is_refused_before_any_work(source, source_folder, tmp_path):
    for given, message in ((source_folder, "has no multi-token prediction layers"), (source, "only in memory")):
        with pytest.raises(UsageError, match=message):
            compiled(given, "model", tmp_path / "out", "quantize:bits=4,")


def test_a_token_budget_rules_out_a_head_with_attention(source, tmp_path):
    with pytest.raises(UsageError, match="needs every token's cache entry"):
        compiled(source, Eagle3().save(tmp_path / "head"), tmp_path / "out", "compress-kv:tokens=64:bits=16,")
