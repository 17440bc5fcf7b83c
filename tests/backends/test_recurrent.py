"""Recurrent layers on every backend and in the exports. Hugging Face, run on one path at a time, is the oracle."""

import random

import numpy as np
import pytest

import infopt
from infopt.errors import NumericalError, UnsupportedModelError, UsageError
from infopt.runtime.executor import Span
from tests.backends.test_conformance import everything, path_to
from tests.compile.export.sessions import exported, run
from tests.compile.export.test_clients import generate
from tests.conftest import BACKENDS
from tests.tiny import (
    HYBRIDS,
    assert_close,
    random_ids,
    source_greedy,
    source_logits,
    tiny_model,
    tiny_of,
    tiny_tokenizer,
)

IDS = random_ids(60)


@pytest.fixture(scope="module", params=HYBRIDS)
def source(request):
    return tiny_of(request.param, initializer_range=0.1, tie_word_embeddings=False)


@pytest.fixture(scope="module")
def folder(source, tmp_path_factory):
    infopt.optimize(source, "none", tokenizer=tiny_tokenizer()).save(
        folder := tmp_path_factory.mktemp("recurrent") / "artifact"
    )
    return folder


def random_steps(executor, seed):
    """Batches of chains and trees, with paths kept, snapshots and copies. Yields token ids with their last logits."""
    rng, known = random.Random(seed), {slot: [] for slot in (0, 3, 900)}
    for _ in range(10):
        spans = []
        for slot in rng.sample(list(known), rng.randint(1, 3)):
            tokens = random_ids(count := rng.choice([1, 2, 3, 7, 20]), rng.randrange(10**6))
            certain = rng.randint(0, count)
            tree = [index - 1 if index <= certain else rng.randint(certain - 1, index - 1) for index in range(count)]
            spans.append(everything(slot, tokens, parents=tree, drafts=count - certain))
        rows = iter(executor.step(spans).logits)
        for span in spans:
            before, logits = known[span.slot], [next(rows) for _ in span.tokens]
            certain = len(span.tokens) - span.drafts
            for leaf in rng.choices(range(certain - 1, len(span.tokens)), k=2):
                path = path_to(span.parents, leaf)
                known[span.slot] = before + [span.tokens[index] for index in path]
                if path:
                    yield known[span.slot], np.stack([logits[index] for index in path])
            executor.keep(span.slot, [*range(len(before)), *(len(before) + index for index in path)])
        executor.recurrent.snapshot(rng.choice(list(known)))
        origin, target = rng.sample(list(known), 2)
        length = executor.reachable(origin, len(known[origin]) - rng.choice([0, 0, 1, 9]))
        executor.copy_prefix(origin, target, max(length, 0))
        known[target] = known[origin][: max(length, 0)]


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("seed", range(3))
def test_random_steps_match_the_source(source, folder, backend, seed):
    for ids, logits in random_steps(infopt.load(folder, backend=backend).engine.executor, seed):
        assert_close(logits, source_logits(source, ids)[-len(logits) :], 1e-3)


@pytest.mark.parametrize("seed", range(3))
def test_on_tvm_they_have_the_bits_of_a_prompt(folder, seed):
    alone = infopt.load(folder, threads=1)
    for ids, logits in random_steps(infopt.load(folder, threads=2).engine.executor, seed):
        np.testing.assert_array_equal(logits, alone.logits(ids, len(logits)))


@pytest.mark.parametrize("backend", BACKENDS)
def test_drafts_batches_and_prefixes_give_the_sources_tokens(source, folder, backend, cheap_steps):
    model, expected = infopt.load(folder, backend=backend, draft=folder), source_greedy(source, IDS[:40], 14)
    drafted = model.generate(IDS[:40], 14, ignore_eos=True)
    assert drafted.token_ids == expected and drafted.stats.steps < 10
    again, short = model.generate_batch([IDS[:40] + expected[:9], IDS[:3]], 5, ignore_eos=True)
    assert again.token_ids == expected[9:] and again.stats.cached_tokens == 39
    assert short.token_ids == source_greedy(source, IDS[:3], 5)
    plain, forced = (model.generate(IDS[:9], regex="(forced [a-z]){3}", speculate=each) for each in (False, True))
    assert forced.token_ids == plain.token_ids and forced.stats.steps < 10


def test_a_slot_goes_back_only_over_drafts_or_to_a_snapshot(folder):
    executor = infopt.load(folder).engine.executor
    executor.step([Span(0, IDS[:5])])
    executor.recurrent.snapshot(0)
    executor.step([Span(0, IDS[5:12], drafts=3)])
    assert [executor.reachable(0, length) for length in (4, 5, 8, 9, 11, 99)] == [0, 5, 5, 9, 11, 12]
    for kept in (range(8), [0, *range(2, 12)]):
        with pytest.raises(UsageError, match="as a draft"):
            executor.keep(0, kept)
    with pytest.raises(UsageError, match="must be a chain"):
        executor.step([Span(0, [1, 2, 3], parents=[-1, 0, 0], drafts=1)])
    executor.truncate(0, 8)
    assert executor.length(0) == 5


def test_a_failed_step_goes_back_to_a_snapshot(source, folder, monkeypatch):
    executor = infopt.load(folder).engine.executor
    executor.step([Span(0, IDS[:5])])
    executor.recurrent.snapshot(0)
    executor.step([Span(0, IDS[5:9])])
    with monkeypatch.context() as patch, pytest.raises(NumericalError):
        patch.setattr(np, "isfinite", np.isnan)
        executor.step([Span(0, IDS[9:12])])
    assert_close(executor.step([Span(0, IDS[5:12])]).logits[0], source_logits(source, IDS[:12])[-1], 1e-3)


@pytest.mark.parametrize("form", ["genai", "standard"])
def test_exports_match_the_source(source, folder, form):
    """The second row is padded: on the right where GenAI's attention wants that, and otherwise on the left."""
    path, padding = exported(folder, form), slice(9, 12) if form == "genai" else slice(0, 3)
    mask = np.ones((2, 16), int)
    mask[1, padding] = 0
    found = run(path, [IDS[:16], IDS[16:32]], [12, 1, 1, 1, 1], mask)["logits"]
    assert_close(found[0], source_logits(source, IDS[:16]), 1e-3)
    assert_close(found[1, mask[1] > 0], source_logits(source, np.compress(mask[1], IDS[16:32]).tolist()), 1e-3)
    client = "genai" if form == "genai" else "loop"
    assert generate(client, path.parent, IDS[:9], 8) == source_greedy(source, IDS[:9], 8)


def test_the_web_format_is_refused_by_cause(folder):
    with pytest.raises(UnsupportedModelError, match="recurrent layers"):
        exported(folder, "web")


def test_a_decay_for_each_key_column(tmp_path):
    source = tiny_model("mamba", num_hidden_layers=1, state_size=6, initializer_range=0.1)
    infopt.optimize(source, "none").save(tmp_path / "artifact")
    for backend in BACKENDS:
        assert_close(infopt.load(tmp_path / "artifact", backend=backend).logits(IDS), source_logits(source, IDS), 1e-3)
    for form in ("genai", "standard"):
        found = run(exported(tmp_path / "artifact", form), [IDS], [50, 1, 9])["logits"]
        assert_close(found[0], source_logits(source, IDS), 1e-3)
