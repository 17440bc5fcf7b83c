"""Routed experts on every backend and in every export. Hugging Face, and then the ops' definitions, are the oracles."""

import numpy as np
import onnx
import pytest
import torch

import infopt
from infopt.artifact.programs import read_program
from infopt.errors import UnsupportedModelError
from infopt.ir import ops, sublayers
from infopt.runtime.executor import Span
from tests.compile.export.sessions import FORMATS, exported, run
from tests.conftest import BACKENDS
from tests.tiny import MIXTURES, assert_close, random_ids, source_greedy, source_logits, tiny_model, tiny_of

IDS = random_ids(200)


@pytest.fixture(scope="module", params=MIXTURES)
def source(request):
    """One has experts that fill neither a tile nor a block."""
    return tiny_of(request.param, **{"intermediate_size": 21} if request.param == "softmax" else {})


@pytest.fixture(scope="module")
def folder(source, tmp_path_factory):
    infopt.optimize(source, "none", backend="ort").save(folder := tmp_path_factory.mktemp("experts") / "artifact")
    return folder


@pytest.fixture(scope="module")
def quantized(tmp_path_factory):
    infopt.optimize(tiny_of("softmax"), "quantize", backend="ort").save(folder := tmp_path_factory.mktemp("q") / "q")
    return folder


@pytest.mark.parametrize("backend", BACKENDS)
def test_logits_and_drafts_match_the_source(source, folder, backend, cheap_steps):
    model = infopt.load(folder, backend=backend, draft=folder)
    assert_close(model.logits(IDS), source_logits(source, IDS), 1e-3)
    drafted = model.generate(IDS[:9], 12, ignore_eos=True)
    assert drafted.token_ids == source_greedy(source, IDS[:9], 12) and drafted.stats.steps < 10


def test_exports_match_the_source(source, folder):
    for form in FORMATS:
        found = run(exported(folder, form), [IDS[:14], IDS[14:28]], [12, 1, 1])["logits"]
        assert_close(found[1], source_logits(source, IDS[14:28]), 1e-3)


def test_shared_and_routed_experts_are_one_sublayer(folder):
    graph = read_program(folder).main
    assert [each.name for each in sublayers(graph)] == ["0.attn", "0.experts", "1.attn", "1.experts"]
    in_sublayers = {node for each in sublayers(graph) for node in each.linears}
    assert len({*graph.find_nodes(op="call_function", target=ops.linear)} - in_sublayers) == 1  # The head.


@pytest.mark.parametrize("backend", BACKENDS)
def test_quantized_experts_match_their_definition(quantized, backend):
    """By the median token, since rounded activations send a few to other experts."""
    expected = read_program(quantized).run(torch.tensor(IDS))[1].numpy()
    errors = np.abs(infopt.load(quantized, backend=backend).logits(IDS) - expected).mean(1)
    assert np.median(errors) < 0.02 * expected.std()


def test_onnx_runtime_gets_its_fused_op(quantized):
    graph = onnx.load(quantized / "build/ort/0.onnx", load_external_data=False).graph
    assert sum(node.op_type == "QMoE" for node in graph.node) == 2


def test_a_token_has_the_same_bits_in_any_step(quantized):
    executor = infopt.load(quantized, backend="tvm", threads=2).engine.executor
    expected = executor.step([Span(0, IDS, range(200))]).logits
    executor = infopt.load(quantized, backend="tvm", threads=1).engine.executor
    found, start = [], 0
    for count in (1, 2, 3, 4, 5, 9, 70):
        spans = [Span(1, random_ids(count, count), ()), Span(0, IDS[start : start + count], range(count))]
        found.append(executor.step(spans).logits)
        start += count
    np.testing.assert_array_equal(np.concatenate(found), expected[:start])


def test_a_step_reads_each_chosen_expert_once_and_no_other(quantized):
    executor = infopt.load(quantized, backend="tvm").engine.executor
    routing = executor.signature.routing
    assert routing.chosen == routing.experts * 3 // 8
    assert executor.step([Span(slot, [7]) for slot in range(5)]).expert_bytes == routing.chosen
    assert executor.step([Span(9, IDS, range(200))]).expert_bytes == routing.experts


def test_cuda_is_refused_before_any_pass(no_calibration):
    with pytest.raises(UnsupportedModelError, match="no CUDA kernels for this model's routed experts"):
        source = tiny_model("mixtral", num_hidden_layers=1)
        infopt.optimize(source, "quantize:bits=4", backend="ort", device="cuda", arch="sm_80")
