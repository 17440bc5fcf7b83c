"""Adapters beside one artifact. The oracle is PEFT's own model."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import infopt
from infopt.artifact.folder import PROVENANCE
from infopt.artifact.programs import read_program
from infopt.capture.sources.adapters import Adapter
from infopt.compile.adapting import add_adapters
from infopt.errors import UnsupportedModelError, UsageError
from infopt.ir import ops
from tests.capture.sources.test_adapters import small, trained
from tests.conftest import BACKENDS
from tests.serve.api.servers import command, served_by_command
from tests.tiny import DATA, assert_close, random_ids, relative_error, source_greedy, source_logits, tiny_model

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

IDS = random_ids(30)
SETTINGS = {
    "all": {"r": 5, "use_rslora": True, "rank_pattern": {"v_proj": 2}, "alpha_pattern": {"up_proj": 3}},
    "some": {"r": 16, "lora_alpha": 32, "target_modules": ["q_proj", "down_proj"], "layers_to_transform": [1, 3]},
}


@pytest.fixture(scope="module")
def adapters(llama, tmp_path_factory):
    """Their folders, and PEFT's models."""
    folders = {name: tmp_path_factory.mktemp(name) for name in SETTINGS}
    return folders, {None: llama} | {name: trained(llama, folders[name], **own) for name, own in SETTINGS.items()}


@pytest.mark.parametrize("backend", BACKENDS)
def test_each_request_of_a_batch_gets_its_own_adapter(artifact, adapters, backend):
    folders, oracles = adapters
    model = infopt.load(artifact, backend=backend, adapters=folders)
    for name, oracle in oracles.items():
        assert_close(model.logits(IDS, adapter=name), source_logits(oracle, IDS), 0.02)
    expected = {name: source_greedy(oracle, IDS, 8) for name, oracle in oracles.items()}
    assert len({*map(tuple, expected.values())}) == 3

    def run(names):
        requests = [model.engine.request(IDS, adapter=name, max_new_tokens=8, ignore_eos=True) for name in names]
        results = model.engine.run(requests)
        assert [each.token_ids for each in results] == [expected[name] for name in names]
        return [each.stats.cached_tokens for each in results]

    assert run(["all", None, "all"]) == [0, 0, len(IDS) - 1]
    assert run(["some", None, "all"]) == [0, len(IDS) - 1, len(IDS) - 1]
    assert_close(model.logits(IDS), source_logits(oracles[None], IDS))


@pytest.mark.parametrize(
    ("family", "overrides", "passes"),
    [
        ("llama", {"num_key_value_heads": 4, "mlp_bias": True}, ""),  # Gains are folded into v_proj and up_proj.
        ("llama", {}, "sparsify:ratio=0.01,"),  # A gain, with no Hadamard transform.
        ("gpt2", {}, ""),  # One transposed matrix is cut into three.
        ("gpt_neox", {}, ""),  # Their rows alternate, head by head.
        ("cohere", {}, ""),  # Rows are reordered for the rotary embedding.
    ],
)
def test_an_adapter_follows_what_calibration_did_to_the_weights(family, overrides, passes, tmp_path):
    base = tiny_model(family, num_hidden_layers=2, initializer_range=0.05, **overrides)
    adapted = trained(base, tmp_path / "lora", r=8)
    compiled = infopt.optimize(base, passes + "quantize:bits=8:method=gptq", backend="ort", calibration=DATA)
    compiled.save(tmp_path / "out")
    model, expected = infopt.load(tmp_path / "out", adapters={"a": tmp_path / "lora"}), source_logits(adapted, IDS)
    assert relative_error(model.logits(IDS, adapter="a"), expected) < 0.04
    assert relative_error(model.logits(IDS), expected) > 0.2


def test_the_kernel_for_integer_factors_computes_the_op(tmp_path):
    base = tiny_model(num_hidden_layers=1, intermediate_size=77, initializer_range=0.05)
    adapted, folders = trained(base, tmp_path / "b", r=7), {"a": tmp_path / "a", "b": tmp_path / "b"}
    trained(base, folders["a"], r=3, target_modules=["up_proj"])
    infopt.optimize(base, "quantize:bits=8:method=gptq", calibration=DATA).save(tmp_path / "out")
    add_adapters(program := read_program(tmp_path / "out"), [*map(Adapter.find, folders.values())], has_kernel=True)
    assert {program.resolve(node)["up"].format for node in program.nodes(ops.low_rank)} == {"int8/32"}
    inputs = program.inputs
    program.inputs = lambda *given: inputs(*given) | {"adapter": torch.full((len(IDS), 1), 2.0)}
    defined = program.run(torch.tensor(IDS))[1]
    assert relative_error(defined, source_logits(adapted, IDS)) < 0.02
    assert relative_error(infopt.load(tmp_path / "out", adapters=folders).logits(IDS, adapter="b"), defined) < 0.02


def test_an_adapter_that_has_been_trained_further_is_read_again(artifact, llama, tmp_path):
    for rank in (2, 3):
        expected = source_logits(trained(llama, tmp_path, r=rank), IDS)
        model = infopt.load(artifact, backend="ort", adapters={"a": tmp_path})
        assert_close(model.logits(IDS, adapter="a"), expected, 0.02)


@pytest.mark.parametrize(("method", "is_refused"), [("gptq", True), ("rtn", False)])
def test_without_provenance_only_an_uncalibrated_artifact_takes_adapters(llama, adapters, tmp_path, method, is_refused):
    infopt.optimize(llama, f"quantize:method={method}", backend="ort", calibration=DATA).save(tmp_path)
    expected = infopt.load(tmp_path, adapters=adapters[0]).logits(IDS, adapter="all")
    manifest = json.loads((tmp_path / "infopt.json").read_bytes()) | {"format_version": 1}
    del manifest["files"][PROVENANCE]
    (tmp_path / PROVENANCE).unlink()
    (tmp_path / "infopt.json").write_text(json.dumps(manifest))
    if is_refused:
        with pytest.raises(UsageError, match="did not record the changes"):
            infopt.load(tmp_path, adapters=adapters[0])
    else:
        assert_close(infopt.load(tmp_path, adapters=adapters[0], rebuild=True).logits(IDS, adapter="all"), expected)


def test_a_merged_adapter_is_not_added_again_unnoticed(source_folder, adapters, tmp_path, caplog):
    infopt.optimize(source_folder, "none", backend="ort", adapter=adapters[0]["all"]).save(tmp_path)
    with pytest.raises(UsageError, match="would count twice"):
        infopt.load(tmp_path, adapters=adapters[0])
    infopt.load(tmp_path, adapters={"some": adapters[0]["some"]})
    assert "added on top of it" in caplog.text


def test_a_pruned_artifact_is_refused(llama, adapters, tmp_path):
    infopt.optimize(llama, "prune-mlp:ratio=0.3", backend="ort", calibration=DATA).save(tmp_path)
    with pytest.raises(UsageError, match="'prune-mlp' has changed the model"):
        infopt.load(tmp_path, adapters=adapters[0])


@pytest.mark.parametrize(
    ("base", "settings", "error", "message"),
    [
        ({}, {"use_dora": True}, UnsupportedModelError, "sets use_dora to True. Merge it instead"),
        ({}, {"init_lora_weights": "olora"}, UnsupportedModelError, "sets init_lora_weights to olora"),
        ({}, {"modules_to_save": ["norm"]}, UnsupportedModelError, "sets modules_to_save"),
        ({}, {"tokens": 310}, UnsupportedModelError, "which is not a LoRA factor"),
        ({"num_hidden_layers": 5}, {}, UnsupportedModelError, r"changes model.layers.4.*which the artifact lacks"),
        ({"intermediate_size": 32}, {}, UsageError, r"does not fit this model.*\(32, 64\).*\(96, 64\)"),
    ],
)
def test_an_adapter_that_cannot_run_unmerged_is_refused(artifact, tmp_path, base, settings, error, message):
    trained(small(**base), tmp_path, **settings)
    with pytest.raises(error, match=message):
        infopt.load(artifact, adapters={"a": tmp_path})


def test_a_diverged_adapter_is_refused(artifact, adapters, tmp_path):
    file = shutil.copytree(adapters[0]["all"], tmp_path / "lora") / "adapter_model.safetensors"
    save_file({name: tensor / 0 for name, tensor in load_file(file).items()}, file)
    with pytest.raises(infopt.InfoptError, match="NaN or too large"):
        infopt.load(artifact, adapters={"a": file.parent})


def test_misuse_is_explained(artifact, model, adapters, tmp_path):
    with pytest.raises(UsageError, match="loaded without any"):
        model.generate("a", adapter="all")
    with pytest.raises(UsageError, match="must map names"):
        infopt.load(artifact, adapters=["my-lora"])
    adapted = infopt.load(artifact, adapters=adapters[0])
    with pytest.raises(UsageError, match="Did you mean 'some'"):
        adapted.generate("a", adapter="same")
    with pytest.raises(UsageError, match="cannot be saved"):
        adapted.save(tmp_path)


def test_a_requests_model_chooses_the_adapter_on_the_server(artifact, adapters):
    model = infopt.load(artifact, adapters=adapters[0])
    with served_by_command(artifact, *(f"--adapter={name}={path}" for name, path in adapters[0].items())) as (_, api):
        assert [each.id for each in api.client.models.list()] == ["tiny", "all", "some"]
        assert api.client.models.retrieve("some").parent == "tiny"
        for asked, name in (("all", "all"), ("gpt-4", None), ("some", "some"), ("tiny", None)):
            reply = api.client.completions.create(model=asked, prompt=IDS, max_tokens=8)
            assert (reply.model, reply.choices[0].text) == (name or "tiny", model.generate(IDS, 8, adapter=name).text)


@pytest.mark.parametrize(("flag", "message"), [("my-lora", "like sql=my-lora"), ("tiny=x", "taken by the model")])
def test_a_bad_flag_is_refused_before_loading(artifact, flag, message, capfd):
    with command("serve", artifact, "--adapter", flag) as process:
        assert process.wait(60) == 2 and message in capfd.readouterr().err
