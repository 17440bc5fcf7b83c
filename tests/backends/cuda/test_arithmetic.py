"""CUDA builds against their programs: rehearsed on the CPU, and on a GPU where there is one."""

import numpy as np
import pytest
import torch

import infopt
from infopt.artifact.programs import read_program
from infopt.errors import NumericalError, UnsupportedModelError
from infopt.runtime.executor import Span
from tests.backends.cuda.cases import CASES, MIXED
from tests.backends.cuda.rehearsal import CUDA_ENGINES, load
from tests.tiny import random_ids, relative_error, source_logits, tiny_model


def stepped_logits(model, ids, graph="main"):
    """By steps of many tokens, of one and of a few. The first 20 are the prompt."""
    spans = [Span(0, ids[a:b], range(b - a), prompt=20 - a) for a, b in ((0, 20), (20, 21), (21, 27), (27, 28))]
    logits = np.concatenate([model._executor.step([span], graph=graph).logits for span in spans])
    model._executor.keep(0, ())
    return logits


def assert_matches_its_program(model, folder):
    program, ids = read_program(folder), random_ids(28)
    for graph in program.graphs:
        expected, dense = (program.run(torch.tensor(ids), graph=graph, prompt=n)[1].numpy() for n in (20, 28))
        found = stepped_logits(model, ids, graph)
        assert relative_error(found[:20], expected[:20]) < 0.01
        # Rounding takes a few sparse activations across their thresholds, which does less than sparsity itself.
        for rows in (slice(20, 21), slice(21, 27), slice(27, 28)):
            assert relative_error(found[rows], expected[rows]) < 0.01 + relative_error(dense[rows], expected[rows]) / 2


@pytest.fixture(scope="module", params=[name for name in CASES if name != MIXED])
def folder(request, case):
    return case(request.param)


@pytest.mark.parametrize("engine", CUDA_ENGINES)
def test_every_format_at_every_size_of_step(folder, engine):
    assert_matches_its_program(load(folder, engine), folder)


@pytest.mark.parametrize("engine", CUDA_ENGINES)
def test_uneven_layers_and_a_draft_graph(mixed, engine):
    assert_matches_its_program(load(mixed, engine), mixed)


@pytest.mark.parametrize("engine", CUDA_ENGINES)
def test_a_tree_beside_another_sequence(mixed, engine):
    """ONNX Runtime has a graph of its own for trees. The conformance tests run it in float32."""
    executor, program, ids = load(mixed, engine)._executor, read_program(mixed), random_ids(24)
    executor.step([Span(0, ids[:20])])
    found = executor.step([Span(0, ids[20:], [2, 3], parents=[-1, 0, 0, 1]), Span(1, ids[:3])]).logits
    paths = [[*ids[:21], ids[22]], [*ids[:22], ids[23]], ids[:3]]
    assert relative_error(found, [program.run(torch.tensor(path))[1][-1].numpy() for path in paths]) < 0.01


@pytest.mark.parametrize("engine", CUDA_ENGINES)
def test_values_past_float16_do_not_overflow(engine, tmp_path, monkeypatch):
    source, ids = tiny_model(num_hidden_layers=2), random_ids(28)
    source.model.layers[0].mlp.up_proj.weight[3] *= 3e4
    source.model.layers[0].mlp.down_proj.weight[5, 3] = 10
    assert source.model(torch.tensor([ids]), output_hidden_states=True).hidden_states[1].abs().max() > 2**17
    infopt.optimize(source, "none", backend="ort").save(tmp_path)
    assert relative_error(stepped_logits(load(tmp_path, engine), ids), source_logits(source, ids)) < 0.02

    monkeypatch.setattr("infopt.calibration.ranges._HEADROOM", 1e-9)
    with pytest.raises(NumericalError):
        stepped_logits(load(tmp_path, engine, rebuild=True), ids)


def test_ort_captures_again_once_its_cache_has_grown(mixed, monkeypatch):
    monkeypatch.setattr("infopt.backends.ort.cuda._MOST_CAPTURES", 2)
    executor = load(mixed, "ort rehearsed")._executor
    first, *_ = [executor.step([Span(0, [5] * count)]).logits for count in (1, 2, 3)]
    np.testing.assert_array_equal(executor.step([Span(1, [5])]).logits, first)
    assert len(executor._plain["main"]._steps) == 1


def test_ort_keeps_the_bindings_of_its_latest_large_steps(mixed, monkeypatch):
    monkeypatch.setattr("infopt.backends.ort.cuda._KEPT_BINDINGS", 2)
    executor, kept = load(mixed, "ort rehearsed")._executor, []
    for count in (20, 21, 20, 22):
        executor.step([Span(0, [5] * count)])
        executor.truncate(0, 0)
        kept.append([*executor._plain["main"]._uncaptured.values()])
    assert kept[2][-1] is kept[0][0] is kept[3][0] and len(kept[3]) == 2


def test_ort_refuses_attention_past_float16():
    source = tiny_model(num_hidden_layers=1)
    source.model.layers[0].self_attn.v_proj.weight[3] *= 1e5
    with pytest.raises(UnsupportedModelError, match="attention on CUDA is float16"):
        infopt.optimize(source, "none", backend="ort", device="cuda", arch="sm_80")
