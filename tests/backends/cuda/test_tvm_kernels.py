"""What only TVM runs on CUDA, against the ops' definitions and the source models."""

import numpy as np
import pytest
import torch
from infopt.backends.tvm.cuda.plan import Region

import infopt
from benchmarks.gpu_check.check.comparison import errors, long_errors
from infopt.artifact.programs import read_program
from infopt.ir import head
from infopt.runtime.executor import Span
from tests.backends.cuda.cases import TVM_CASES
from tests.backends.cuda.rehearsal import TVM_ENGINES, load
from tests.backends.test_recurrent import random_steps
from tests.capture.sources.test_adapters import trained
from tests.tiny import HYBRIDS, random_ids, relative_error, source_logits, tiny_model, tiny_tokenizer

pytestmark = pytest.mark.parametrize("engine", TVM_ENGINES)


@pytest.mark.parametrize("name", TVM_CASES)
def test_every_kind_of_step(case, name, engine):
    executor, program = load(case(name), engine).engine.executor, read_program(case(name))
    tolerance = 0.01 if name == "caches" else 0.003
    findings = [*errors(executor, program, "main", tolerance), *long_errors(executor, program, tolerance)]
    assert findings and [name for name, error, most in findings if not error <= most] == []


@pytest.mark.parametrize("name", HYBRIDS)
def test_recurrent_state_through_drafts_snapshots_and_copies(case, name, engine):
    program = read_program(case(name))
    for ids, logits in random_steps(load(case(name), engine).engine.executor, seed=0):
        assert relative_error(logits, program.run(torch.tensor(ids))[1][-len(logits) :].numpy()) < 0.01


def test_a_two_stage_head_gives_exact_logits_when_asked(case, engine):
    result = load(case("imported"), engine).engine.executor.step([Span(0, random_ids(5))])
    program = read_program(case("imported"))
    expected = result.hidden[0] @ program.resolve(head(program.main))["weight"].dense().numpy().T
    best = np.argsort(-expected)[:8]
    assert relative_error(result.exact_logits(result.hidden[0]), expected) < 0.002
    assert np.abs(result.logits[0] - expected)[best].max() < 0.002 * expected.std() < np.std(result.logits - expected)


@pytest.mark.parametrize("name", ["caches", "wide heads"])
def test_the_cache_reads_back_as_the_cpus_does(case, name, engine):
    """The CPU's has a pair of arrays for each type, which for these models is for each layer."""
    executors = [load(case(name), each).engine.executor for each in (engine, "tvm")]
    for executor in executors:
        executor.step([Span(0, random_ids(70))])
        executor.keep(0, [0, 3, *range(20, 70)])
    for found, expected in zip(*(executor.read(0, 1, 50) for executor in executors), strict=True):
        assert relative_error(found, expected) < 0.02


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_each_token_of_a_batch_gets_its_own_adapter(engine, tmp_path):
    source, ids = tiny_model(num_hidden_layers=2, initializer_range=0.08), random_ids(9)
    infopt.optimize(source, "none", backend="ort").save(tmp_path / "base")
    settings = {"all": {"r": 5}, "some": {"r": 16, "target_modules": ["q_proj", "down_proj"]}}
    oracles = [source, *(trained(source, tmp_path / name, **own) for name, own in settings.items())]
    executor = load(tmp_path / "base", engine, adapters={name: tmp_path / name for name in settings}).engine.executor
    for slot in range(3):
        executor.set_adapter(slot, slot)
    found = executor.step([Span(slot, ids) for slot in range(3)]).logits
    expected = [source_logits(oracle, ids)[-1] for oracle in oracles]
    assert (
        relative_error(found, np.stack(expected)) < 0.003 < min(relative_error(x, expected[0]) for x in found[1:]) / 10
    )


def test_a_grammar_with_drafts(engine, tmp_path):
    infopt.optimize(tiny_model(num_hidden_layers=1), "none", backend="ort", tokenizer=tiny_tokenizer()).save(tmp_path)
    found, expected = (load(tmp_path, x).generate([5, 6], regex="(forced [a-z]){3}").text for x in (engine, "ort"))
    assert found == expected and found.count("forced") == 3


def test_attention_on_values_past_float16(engine, tmp_path):
    source, ids = tiny_model(num_hidden_layers=1, initializer_range=0.08), random_ids(12)
    attention = source.model.layers[0].self_attn
    attention.v_proj.weight *= 1e5
    attention.o_proj.weight /= 1e5
    infopt.optimize(source, "none", backend="ort").save(tmp_path)
    assert relative_error(load(tmp_path, engine).logits(ids), source_logits(source, ids)) < 0.01


def test_top_k_with_ties_and_many_parts(engine, tmp_path):
    source = tiny_model(num_hidden_layers=1, vocab_size=9001, tie_word_embeddings=False)
    source.lm_head.weight[4500:9000] = source.lm_head.weight[:4500]
    infopt.optimize(source, "none", backend="ort").save(tmp_path)
    executor = load(tmp_path, engine).engine.executor
    everything = executor.step([Span(0, [5, 6, 7], range(3))]).logits
    for k in (1, 7, 64):
        top = executor.step([Span(k, [5, 6, 7], range(3))], k)
        np.testing.assert_array_equal(top.token_ids, np.argsort(-everything, kind="stable")[:, :k])
        np.testing.assert_array_equal(top.logits, np.take_along_axis(everything, top.token_ids, 1))


def test_what_an_overflow_left_in_a_page_does_no_harm_to_the_next_sequence(engine, tmp_path):
    source, ids = tiny_model(num_hidden_layers=1, tie_word_embeddings=False), random_ids(5)
    infopt.optimize(source, "none", backend="ort").save(tmp_path)
    executor = load(tmp_path, engine).engine.executor
    expected = executor.step([Span(0, ids)]).logits
    executor.keep(0, ())
    executor._device.upload(Region.CACHE, np.full(32 * executor.entry_bytes, 255, np.uint8))
    np.testing.assert_array_equal(executor.step([Span(0, ids)]).logits, expected)
