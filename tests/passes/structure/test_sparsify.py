"""The oracle is the source model, with hooks that mask the inputs of its linears."""

from contextlib import ExitStack

import numpy as np
import pytest
import torch

import infopt
from infopt.artifact.programs import read_program
from infopt.errors import UsageError
from infopt.ir import linear_groups, ops
from infopt.ir.program import attributes, operands
from infopt.runtime.executor import Span
from tests.conftest import BACKENDS, record
from tests.tiny import DATA, assert_close, divergence, random_ids, relative_error, source_logits, tiny_model

IDS = random_ids(24)


@pytest.fixture(scope="module")
def source():
    return tiny_model("qwen2", num_hidden_layers=2, layer_types=["sliding_attention", "full_attention"])


@pytest.fixture(scope="module")
def folder(source, tmp_path_factory):
    infopt.optimize(source, "sparsify:select=weighted", calibration=DATA).save(folder := tmp_path_factory.mktemp("s"))
    return folder


def masked_logits(source, folder, ids, prompt, dropped=None):
    def hook(thresholds):
        def mask(_, inputs):
            is_dropped = (inputs[0].abs() < thresholds) & (torch.arange(len(ids)) >= prompt)[:, None]
            (dropped if dropped is not None else []).append(is_dropped[0, prompt:])
            return inputs[0] * ~is_dropped

        return mask

    program = read_program(folder)
    with ExitStack() as hooks:
        for node in program.nodes(ops.sparsify):
            for linear in node.users:
                module = source.get_submodule(attributes(linear)["weight"].removesuffix(".weight"))
                hooks.enter_context(module.register_forward_pre_hook(hook(program.resolve(node)["thresholds"].dense())))
        return source_logits(source, ids)


def test_the_ratio_is_met_on_other_text(source, folder):
    masked_logits(source, folder, random_ids(200), 1, dropped := [])
    assert torch.cat(dropped, 1).float().mean() == pytest.approx(0.4, abs=0.03)
    assert record(infopt.load(folder))["activations_skipped"] == pytest.approx(0.4, abs=0.02)


@pytest.mark.parametrize("backend", BACKENDS)
def test_generated_tokens_are_masked_in_trees_and_batches_and_prompts_are_not(backend, source, folder):
    model = infopt.load(folder, backend=backend)
    assert_close(model.logits(IDS), masked_logits(source, folder, IDS, 1))
    assert divergence(model.logits(IDS), source_logits(source, IDS)) > 0.01

    step = model._executor.step
    assert_close(step([Span(0, IDS[:9], prompt=9)]).logits[0], source_logits(source, IDS[:9])[-1])
    tree, chain = Span(0, [5, 6, 7, 8], range(4), [-1, 0, 0, 2]), Span(1, IDS, range(24), prompt=20)
    paths = [masked_logits(source, folder, IDS[:9] + path, 9)[-1] for path in ([5], [5, 6], [5, 7], [5, 7, 8])]
    assert_close(step([tree, chain]).logits, np.concatenate([paths, masked_logits(source, folder, IDS, 20)]))


def test_a_prompt_does_not_reuse_what_was_generated(source, folder):
    model = infopt.load(folder)
    longer = IDS + model.generate(IDS, 10, ignore_eos=True).token_ids
    out = model.generate(longer, 6, ignore_eos=True)
    assert out.stats.cached_tokens == len(IDS)
    expected = masked_logits(source, folder, longer + out.token_ids, len(longer))[len(longer) - 1 : -1]
    assert out.token_ids == expected.argmax(1).tolist()


@pytest.mark.usefixtures("cheap_steps")
@pytest.mark.parametrize("bits", [5, 8])
def test_quantized_inputs_stay_unrotated_and_speculation_exact(bits, folder, tmp_path):
    infopt.optimize(folder, f"quantize:bits={bits}:method=gptq", calibration=DATA).save(tmp_path)
    program = read_program(tmp_path)
    for group in linear_groups(program.main):
        is_sparse = "input-major" in program.resolve(group[0])["weight"].format
        assert (operands(group[0])[0].target is ops.hadamard) != is_sparse
    assert sum("input-major" in weight.format for weight in program.weights.values()) > 7
    dense = infopt.load(tmp_path)._executor.step([Span(0, IDS, range(24), prompt=24)]).logits
    assert relative_error(dense, read_program(folder).run(torch.tensor(IDS), prompt=24)[1]) < 12 * 2.0**-bits
    model, prompts = infopt.load(tmp_path, draft=tmp_path), [IDS, IDS[:3]]
    fast = model.generate(IDS, 40, ignore_eos=True)
    batch = infopt.load(tmp_path, threads=1).generate_batch(prompts, 40, ignore_eos=True, speculate=False)
    assert fast.token_ids == batch[0].token_ids and fast.stats.steps < 30


def test_a_relus_zeros_are_skipped_exactly():
    source = tiny_model("opt")
    model = infopt.optimize(source, "sparsify:ratio=0", calibration=DATA)
    assert_close(model.logits(IDS), source_logits(source, IDS))
    assert record(model)["weights_skipped"] == pytest.approx(0.5 * 96 / (4 * 64 + 2 * 96), abs=0.02)


def test_a_weight_with_two_readers_stays_dense():
    source = tiny_model(num_hidden_layers=2)
    source.model.layers[1].mlp.up_proj.weight = source.model.layers[0].mlp.up_proj.weight
    model = infopt.optimize(source, "sparsify:allocate=false", backend="ort", calibration=DATA)
    names = [name for name, weight in read_program(model._artifact.folder).weights.items() if "input" in weight.format]
    assert {name.split(".")[-2] for name in names} == {"q_proj", "k_proj", "v_proj", "o_proj", "down_proj"}


def test_the_ratio_goes_where_it_does_least_harm():
    source = tiny_model(initializer_range=0.1)
    for layer in source.model.layers[::2]:
        layer.mlp.down_proj.weight *= 0.05
        layer.self_attn.o_proj.weight *= 0.05
    spread, uniform = (
        infopt.optimize(source, f"sparsify:allocate={each}", backend="ort", calibration=DATA) for each in (True, False)
    )
    ids = random_ids(100)
    assert divergence(spread.logits(ids), source_logits(source, ids)) < 0.3 * divergence(
        uniform.logits(ids), source_logits(source, ids)
    )


def test_onnx_runtime_says_that_it_gains_nothing(source, caplog):
    infopt.optimize(source, "sparsify:allocate=false,quantize", backend="ort", calibration=DATA)
    assert "no faster" in caplog.text


@pytest.mark.usefixtures("no_calibration")
@pytest.mark.parametrize(("ratio", "message"), [(0, "has no ReLU"), (1.0, "0.95"), (-0.1, "ratio")])
def test_what_cannot_be_met_is_refused(ratio, message, artifact):
    with pytest.raises(UsageError, match=message):
        infopt.optimize(artifact, f"sparsify:ratio={ratio}")
