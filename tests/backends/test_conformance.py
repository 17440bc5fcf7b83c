"""The executor contract, which every backend must meet. Hugging Face, run on one path at a time, is the oracle."""

import random

import numpy as np
import pytest
import torch
from infopt.passes import Pass, Stage
from transformers import DynamicCache

import infopt
from infopt.artifact.programs import read_program
from infopt.errors import NumericalError, UsageError
from infopt.ir import MAIN, FloatWeight, WeightName, head, ops, sublayers
from infopt.ir.ports import graph_input, new_graph
from infopt.ir.program import operands
from infopt.runtime.executor import MAX_STEP_TOKENS, Span
from tests import tiny
from tests.backends.cuda.rehearsal import CUDA_ENGINES, load
from tests.conftest import BACKENDS
from tests.tiny import random_ids, source_logits, tiny_model


class AddDrafts(Pass):
    """Adds a graph that skips the last layer and shares the cache, and one that maps hidden states to logits."""

    name = "add-drafts"
    stage = Stage.DRAFTING

    def run(self, program, context):
        program.graphs["short"] = short = program.copy().main
        for sublayer in sublayers(short)[-2:]:
            sublayer.join.replace_all_uses_with(operands(sublayer.join)[0])
        program.graphs["head"] = graph = new_graph()
        hidden = graph.call_function(ops.activation, (graph_input(graph, "states"),), {"kind": "tanh"})
        graph.output((hidden, graph.call_function(ops.linear, (hidden,), head(program.main).kwargs)))
        return {}


@pytest.fixture(scope="module")
def source():
    """Layers alternate between a window of 8 and full attention."""
    return tiny_model("qwen2", max_position_embeddings=2048)


@pytest.fixture(scope="module")
def folder(source, tmp_path_factory):
    folder = tmp_path_factory.mktemp("conformance")
    infopt.optimize(source, [AddDrafts()]).save(folder)
    return folder


@pytest.fixture(params=[*BACKENDS, *CUDA_ENGINES])
def engine(request):
    return request.param


@pytest.fixture
def executor(engine, folder, monkeypatch):
    """On CUDA, ONNX Runtime keeps all that it can in float32, so that rounding hides no fault."""
    if engine.startswith("ort "):
        monkeypatch.setattr("infopt.calibration.ranges._HEADROOM", 1e9)
    return load(folder, engine)._executor


@pytest.fixture
def assert_close(engine):
    """This model magnifies the 2**-11 of float16: in attention for ONNX Runtime on CUDA, and in matmuls too for TVM."""
    least = 0 if engine in BACKENDS else 0.02 if engine.startswith("ort ") else 0.04
    return lambda found, expected, tolerance=2e-4: tiny.assert_close(found, expected, max(tolerance, least))


def everything(slot, tokens, **given):
    return Span(slot, tokens, range(len(tokens)), **given)


def path_to(parents, index):
    return [] if index < 0 else [*path_to(parents, parents[index]), index]


def test_a_long_prompt_in_chunks(executor, assert_close, source):
    ids = random_ids(1100)
    chunks = [ids[start : start + MAX_STEP_TOKENS] for start in range(0, len(ids), MAX_STEP_TOKENS)]
    for chunk in chunks[:-1]:
        assert executor.step([Span(0, chunk, wanted=())]).logits.shape == (0, 300)
    assert_close(executor.step([everything(0, chunks[-1])]).logits, source_logits(source, ids)[1024:], 1e-3)
    assert executor.length(0) == 1100


def test_wanted_rows_hidden_states_and_top_k(executor, assert_close, source):
    ids = random_ids(9)
    full = executor.step([Span(0, ids, wanted=[7, 2])])
    assert_close(full.logits, source_logits(source, ids)[[7, 2]])
    assert_close(full.hidden, source.model(torch.tensor([ids])).last_hidden_state[0, [7, 2]])
    top = executor.step([Span(1, ids, wanted=[7, 2])], top_k=5)
    np.testing.assert_array_equal(top.token_ids, np.argsort(-full.logits)[:, :5])
    assert_close(top.logits, -np.sort(-full.logits)[:, :5])


@pytest.mark.parametrize("seed", range(6))
def test_random_batches_of_trees_with_keeps_and_copies(executor, assert_close, source, seed):
    rng, known = random.Random(seed), {slot: [] for slot in (0, 3, 4, 900)}
    for _ in range(8):
        spans = []
        for slot in rng.sample(list(known), rng.randint(1, 4)):
            tokens = random_ids(rng.choice([1, 2, 3, 7, 17, 30]), rng.randrange(10**6))
            tree = [rng.randint(max(index - 3, -1), index - 1) for index in range(len(tokens))]
            spans.append(everything(slot, tokens, parents=tree if rng.random() < 0.6 else None))
        rows = iter(executor.step(spans).logits)
        for span in spans:
            before, parents = known[span.slot], span.parents or range(-1, len(span.tokens) - 1)
            logits = [next(rows) for _ in span.tokens]
            for leaf in rng.choices(range(len(span.tokens)), k=3):
                path = path_to(parents, leaf)
                known[span.slot] = before + [span.tokens[index] for index in path]
                assert_close([logits[index] for index in path], source_logits(source, known[span.slot])[len(before) :])
            executor.keep(span.slot, [*range(len(before)), *(len(before) + index for index in path)])
        origin, target = rng.sample(list(known), 2)
        known[target] = known[origin][: rng.randint(0, len(known[origin]))]
        executor.copy_prefix(origin, target, len(known[target]))
    assert {slot: executor.length(slot) for slot in known} == {slot: len(ids) for slot, ids in known.items()}


def test_an_idle_slot_and_a_nearly_full_one_beside_a_long_span(executor, assert_close, source):
    ids = random_ids(512)
    for slot, start, stop in ((0, 0, 256), (0, 256, 510), (1, 0, 9)):
        executor.step([Span(slot, ids[start:stop])])
    expected = source_logits(source, ids)
    assert_close(executor.step([Span(0, ids[510:511]), Span(2, ids[:40])]).logits, expected[[510, 39]], 1e-3)
    assert_close(executor.step([Span(0, ids[511:]), Span(1, ids[9:10])]).logits, expected[[511, 9]], 1e-3)


def test_entries_keep_their_positions_after_an_eviction(executor, assert_close, source):
    ids, kept = random_ids(41), [0, 1, 5, 20, *range(33, 40)]
    executor.step([Span(0, ids[:40])])
    executor.keep(0, kept)
    cache = source(torch.tensor([ids[:40]]), cache=DynamicCache()).cache
    for layer in cache.layers:
        layer.keys, layer.values = layer.keys[:, :, kept], layer.values[:, :, kept]
    expected = source(torch.tensor([ids[40:]]), position_ids=torch.tensor([[40]]), cache=cache).logits[0]
    assert_close(executor.step([Span(0, ids[40:])]).logits, expected)


def test_given_positions_are_used(executor, assert_close, source):
    ids, positions = random_ids(5), [1000, 1001, 1003, 1004, 1007]
    found = executor.step([everything(0, ids, positions=positions)]).logits
    assert_close(found, source_logits(source, ids, positions), 1e-3)
    assert np.abs(found - source_logits(source, ids)).max() > 0.1


def test_a_draft_graph_shares_the_cache(executor, assert_close, folder):
    ids = random_ids(12)
    executor.step([Span(0, ids[:10])], graph=MAIN)
    expected = read_program(folder).run(torch.tensor(ids), graph="short")[1]
    assert_close(executor.step([everything(0, ids[10:])], graph="short").logits, expected[10:])


def test_a_draft_graph_takes_states_and_leaves_the_cache_alone(executor, assert_close, source):
    states = executor.step([everything(0, random_ids(3))]).hidden
    found = executor.step([Span(0, [5, 6, 7], wanted=[2, 0], states=states)], graph="head")
    assert_close(found.logits, source.lm_head(torch.tensor(states[[2, 0]]).tanh()))
    assert executor.length(0) == 3


@pytest.mark.parametrize(
    ("spans", "options"),
    [
        ([], {}),
        ([Span(0, [1] * 257)], {}),
        ([Span(0, [300])], {}),
        ([Span(0, [-1])], {}),
        ([Span(0, [1]), Span(0, [1])], {}),
        ([Span(0, [1], wanted=[1])], {}),
        ([Span(0, [1, 1], parents=[-1, 1])], {}),
        ([Span(0, [1, 1], positions=[4, 4])], {}),
        ([Span(0, [1], positions=[2048])], {}),
        ([Span(0, [1])], {"top_k": 65}),
        ([Span(0, [1])], {"graph": "head"}),
        ([Span(0, [1])], {"graph": "other"}),
    ],
)
def test_a_bad_step_is_refused_and_changes_nothing(folder, spans, options):
    executor = infopt.load(folder)._executor
    with pytest.raises(UsageError):
        executor.step(spans, **options)
    assert executor.length(0) == 0


class Poison(Pass):
    """Puts one NaN among the logits, or among the last hidden states."""

    name = "poison"
    stage = Stage.DRAFTING
    where: str

    def run(self, program, context):
        node, size = (head(program.main), 300) if self.where == "logits" else (head(program.main).args[0], 64)
        program.weights["poison"] = FloatWeight(torch.zeros(size).index_fill(0, torch.tensor(7), torch.nan))
        node.update_kwarg("bias", WeightName("poison"))
        return {}


@pytest.mark.parametrize("where", ["logits", "hidden"])
def test_one_nan_stops_greedy_decoding(where, engine, tmp_path):
    infopt.optimize(tiny_model(num_hidden_layers=1), ["quantize", Poison(where=where)], backend="ort").save(tmp_path)
    with pytest.raises(NumericalError):
        load(tmp_path, engine).generate([5, 6])
