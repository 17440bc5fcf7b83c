"""Many requests at once. The oracle is the source model, or the same request alone on a fresh cache."""

import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import infopt
from infopt.errors import NumericalError, UsageError
from infopt.runtime.executor import shared_length
from infopt.runtime.speculation.controller import Controller
from infopt.runtime.speculation.costs import SIZES
from infopt.serve.api.protocol import CompletionParams
from infopt.serve.api.request_group import RequestGroup
from tests.conftest import BACKENDS
from tests.serve.api.servers import wait_until
from tests.tiny import random_ids, source_greedy, tiny_model

SAMPLINGS = [
    {},
    {"temperature": 1, "top_k": 5},
    {"temperature": 0.7, "top_p": 0.9},
    {"repetition_penalty": 1.5},
    {"logprobs": 2},
    {"no_repeat_ngram_size": 3, "suppress_tokens": range(100), "min_new_tokens": 20},
    {"speculate": False},
]


def random_requests(seed, count):
    """Prompts that share prefixes of every length, and repeat themselves so that there is something to draft."""
    rng, stems = random.Random(seed), [random_ids(12, stem) * 12 for stem in range(3)]
    for number in range(count):
        prompt = rng.choice(stems)[: rng.randint(1, 140)] + random_ids(4, number)[: rng.randint(0, 4)]
        yield prompt, {"max_new_tokens": rng.randint(1, 70), "seed": number, **rng.choice(SAMPLINGS)}


def alone(model, prompt, options):
    model.reset()
    return model.generate(prompt, **options | {"speculate": False}).token_ids


def spy_on_steps(model, monkeypatch):
    steps, step = [], model.engine.executor.step
    monkeypatch.setattr(model.engine.executor, "step", lambda spans, *rest: steps.append(spans) or step(spans, *rest))
    return steps


@pytest.fixture
def eager_drafts(monkeypatch):
    """Every guess is verified, however unlikely."""
    monkeypatch.setattr(Controller, "least_probability", lambda self, size: 0 if size < 5 else 1)
    monkeypatch.setattr(Controller, "best_size", lambda self, drafts: max(x for x in SIZES if x <= len(drafts) + 1))


@pytest.fixture(scope="module")
def budgeted(source_folder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("budgeted") / "tiny"
    passes = "quantize:method=rtn,compress-kv:tokens=64"
    infopt.optimize(source_folder, passes, calibration=[random_ids(40)]).save(folder)
    return folder


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize(
    ("kind", "entries"), [("artifact", None), ("artifact", 450), ("budgeted", None), ("budgeted", 200)]
)
def test_output_does_not_depend_on_neighbours_and_memory_is_bounded(request, kind, entries, seed, eager_drafts):
    reference, rng = infopt.load(folder := request.getfixturevalue(kind)), random.Random(seed)
    model = infopt.load(folder, cache_memory=entries and entries * reference.engine.executor.entry_bytes)
    engine, coming, started, held = model.engine, list(random_requests(seed, 40)), [], 0
    while coming or not all(each.is_done for each, *_ in started):
        while coming and rng.random() < (0.4 if len(coming) > 15 else 0.05):
            prompt, options = coming.pop()
            started.append((each := model.engine.request(prompt, **options), prompt, options))
            engine.submit(each)
        if started and rng.random() < 0.02:
            engine.cancel(started.pop(rng.randrange(len(started)))[0])
        engine.step()
        held = max(held, model.engine.executor.held_entries())
    for each, prompt, options in started:
        assert each.result().token_ids == alone(reference, prompt, options)
    assert sum(each.result().stats.cached_tokens for each, *_ in started) > 0
    assert any(each.drafting.accepted for each, *_ in started)
    # The bound counts entries, and a sequence's last page may be part empty.
    assert held <= entries + 64 if entries else held > 450


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_request_that_loses_its_slot_still_finishes(artifact, llama, backend, monkeypatch):
    size = infopt.load(artifact, backend=backend).engine.executor.entry_bytes
    model, prompts = infopt.load(artifact, backend=backend, cache_memory=300 * size), [random_ids(9, n) for n in (1, 2)]
    steps = spy_on_steps(model, monkeypatch)
    results = model.generate_batch(prompts, 200, ignore_eos=True, speculate=False)
    assert [each.token_ids for each in results] == [source_greedy(llama, prompt, 200) for prompt in prompts]
    assert len(steps[0]) == 2 and max(len(span.tokens) for spans in steps for span in spans) > 60


def test_less_memory_than_a_context_shortens_the_context(artifact, model):
    small = infopt.load(artifact, cache_memory=f"{50 * model.engine.executor.entry_bytes / 1024} KiB")
    assert len(small.generate(random_ids(40), ignore_eos=True).token_ids) == 10
    for memory, message in ((100, "at least"), ("lots", "like '4GiB'")):
        with pytest.raises(UsageError, match=message):
            infopt.load(artifact, cache_memory=memory)


def test_a_long_prompt_is_read_between_decode_steps(model, monkeypatch):
    stream = model.stream("one", 100, ignore_eos=True, speculate=False)
    next(stream)
    steps = spy_on_steps(model, monkeypatch)
    model.generate(random_ids(200), 1)
    assert [[len(span.tokens) for span in spans] for spans in steps] == [[1, 63], [1, 63], [1, 63], [1, 11]]


def test_short_prompts_do_not_starve_a_long_one(model):
    model.engine.submit(model.engine.request([5], max_new_tokens=99, ignore_eos=True))
    model.engine.step()
    model.engine.submit(long := model.engine.request(random_ids(240, 99), max_new_tokens=1))
    for seed in range(9):
        model.engine.submit(model.engine.request(random_ids(63, seed), max_new_tokens=1))
        model.engine.step()
    assert long.finish_reason


def submit_group(model, prompts, **options):
    requests = model.engine.inputs.requests(prompts, 1, {"ignore_eos": True, "speculate": False, **options})
    model.engine.submit(*requests)
    return requests


def steps_until_done(model, requests):
    steps = 0
    while not all(request.is_done for request in requests):
        model.engine.step()
        steps += 1
    return steps


@pytest.mark.parametrize(("backend", "entries"), [("tvm", None), ("ort", None), ("tvm", 900)])
def test_a_large_group_shares_its_slots_and_gives_the_same_tokens(artifact, model, backend, entries):
    shared = infopt.load(
        artifact, backend=backend, cache_memory=entries and entries * model.engine.executor.entry_bytes
    )
    prompts = [random_ids(5, seed) for seed in range(66)]
    large = submit_group(shared, prompts[:64], max_new_tokens=60)
    for _ in range(10):
        shared.engine.step()
    small = submit_group(shared, prompts[64:], max_new_tokens=8)
    assert steps_until_done(shared, small) == 8
    steps_until_done(shared, large)
    expected = model.generate_batch(prompts, 60, ignore_eos=True, speculate=False)
    for request, out, count in zip(large + small, expected, [60] * 64 + [8] * 2, strict=True):
        assert request.result().token_ids == out.token_ids[:count]


def test_two_large_groups_get_half_each_and_nothing_is_read_twice(model, monkeypatch):
    steps, groups = spy_on_steps(model, monkeypatch), []
    for first in (3, 100):
        groups.append(submit_group(model, [[token] for token in range(first, first + 64)], max_new_tokens=20))
        model.engine.step()
    assert list(model.engine._scheduler.slots.shares().values()) == [16, 16]
    steps_until_done(model, groups[0] + groups[1])
    assert sum(len(span.tokens) for spans in steps for span in spans) == 128 * 20
    assert len(steps) <= 128 * 20 // 32 + 2


def test_a_prompt_does_not_wait_for_all_those_of_a_large_group(model):
    submit_group(model, [random_ids(200, seed) for seed in range(40)], max_new_tokens=1)
    model.engine.step()
    assert steps_until_done(model, submit_group(model, [random_ids(220, 99)], max_new_tokens=1)) <= 4


def test_each_job_of_a_server_is_a_group(model):
    groups = [
        RequestGroup(model.engine, CompletionParams(["one"], samples, {"max_new_tokens": 9, "ignore_eos": True}))
        for samples in (64, 1)
    ]
    for group in groups:
        for request in group.requests:
            model.engine.submit(request)
        model.engine.step()
    assert groups[1].has_output


def test_a_thread_is_answered_while_another_runs_a_large_batch(model, monkeypatch):
    def end_first_step_once_both_have_come(*given):
        result = step(*given)
        wait_until(lambda: len(steps) != 1 or model.engine._scheduler._inbox)
        return result

    steps, options = spy_on_steps(model, monkeypatch), {"ignore_eos": True, "speculate": False}
    step = model.engine.executor.step
    monkeypatch.setattr(model.engine.executor, "step", end_first_step_once_both_have_come)
    with ThreadPoolExecutor() as pool:
        batch = pool.submit(model.generate_batch, [[token] for token in range(64)], 20, **options)
        wait_until(lambda: steps)
        model.generate([200, 201, 202], 1, **options)
    assert len(batch.result()) == 64
    assert any(list(span.tokens) == [200, 201, 202] for span in steps[1])


def test_a_thread_joins_and_leaves_while_another_keeps_stepping(model):
    with ThreadPoolExecutor() as pool, model.engine._lock:
        other = pool.submit(model.generate, [5], 3, ignore_eos=True)
        wait_until(lambda: model.engine.step() or other.done())
    assert len(other.result().token_ids) == 3


def test_samples_share_a_prompt_that_is_longer_than_the_token_budget(budgeted):
    samples = infopt.load(budgeted).generate(random_ids(200), 4, n=3, temperature=1, ignore_eos=True)
    assert [each.stats.cached_tokens > 190 for each in samples] == [False, True, True]


def test_drafts_are_shared_by_a_small_batch_and_stop_in_a_large_one(model, cheap_steps, monkeypatch):
    steps = spy_on_steps(model, monkeypatch)
    for count in (3, 12):
        model.generate_batch([random_ids(5, seed) * 6 for seed in range(count)], 40, ignore_eos=True)
    decoding = [spans for spans in steps if all(span.prompt <= 0 for span in spans)]
    assert any(sum(len(span.tokens) > 1 for span in spans) > 1 for spans in decoding)
    assert max(sum(len(span.tokens) - 1 for span in spans) for spans in decoding) <= 15
    assert {len(span.tokens) for spans in decoding if len(spans) > 8 for span in spans} == {1}


def test_samples_read_their_prompt_once(model, monkeypatch):
    steps, options = spy_on_steps(model, monkeypatch), {"temperature": 1, "seed": 4, "ignore_eos": True}
    samples = model.generate(prompt := random_ids(100), 8, n=5, **options)
    assert sum(min(span.prompt, len(span.tokens)) for spans in steps for span in spans if span.prompt > 0) == 104
    assert len({tuple(each.token_ids) for each in samples}) == 5
    assert samples[0].token_ids == model.generate(prompt, 8, **options).token_ids
    with pytest.raises(UsageError, match="n must be"):
        model.generate(prompt, n=0)


def test_a_batch_is_ordered_so_that_prefixes_are_read_once(artifact, model):
    small = infopt.load(artifact, cache_memory=256 * model.engine.executor.entry_bytes)
    prompts = [[*random_ids(150, number % 4), 10 + number] for number in range(24)]
    assert sum(each.stats.cached_tokens for each in small.generate_batch(prompts, 2)) == 20 * 150


@pytest.mark.parametrize("backend", BACKENDS)
def test_several_conversations_keep_their_prefixes(artifact, llama, backend):
    model, prompts = infopt.load(artifact, backend=backend), [random_ids(50, seed) for seed in range(2)]
    for prompt in prompts:
        model.generate(prompt, 1)
    for prompt in prompts:
        out = model.generate(longer := [*prompt[:40], 7, 8], 4, ignore_eos=True)
        assert (out.stats.cached_tokens, out.token_ids) == (40, source_greedy(llama, longer, 4))


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_request_that_overflows_fails_alone(backend):
    source = tiny_model(tie_word_embeddings=False)
    model_input = source.get_input_embeddings().weight.data
    expected = source_greedy(source, [5, 6], 10)
    model_input[poison := next(token for token in range(7, 300) if token not in expected)] = torch.nan
    model = infopt.optimize(source, "none", backend=backend)
    model.engine.submit(sound := model.engine.request([5, 6], max_new_tokens=10, ignore_eos=True))
    with pytest.raises(NumericalError):
        model.generate([5, poison])
    assert model.engine.run([sound])[0].token_ids == expected


def test_logprobs_are_the_sources(model, llama):
    out = model.generate(prompt := random_ids(9), 6, logprobs=3, temperature=2, seed=0, ignore_eos=True)
    expected = llama(torch.tensor([prompt + out.token_ids])).logits[0, 8:-1].log_softmax(-1).detach()
    for token, found, row in zip(out.token_ids, out.logprobs, expected, strict=True):
        assert (found.token_id, list(found.top)) == (token, row.topk(3).indices.tolist())
        np.testing.assert_allclose([found.logprob, *found.top.values()], [row[token], *row.topk(3).values], atol=1e-4)


def test_shared_length_finds_the_first_difference():
    for same in range(70):
        assert shared_length([1] * same + [2] * 9, [1] * same + [3] * 5, 60) == min(same, 60)
