"""A search's attempts are the samples that `generate(n=)` gives for its seed, so those are the oracle."""

import math
import re
import statistics
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import infopt
from infopt.errors import UsageError
from tests.scripted import WEATHER, hermes_call
from tests.tiny import random_ids, tiny_of

PROMPT = "Count"
SHORT = {"regex": "[a-z ]{0,24}[1-3]?", "temperature": 2, "max_new_tokens": 30, "logit_bias": {2: 3}}
"""Their lengths vary, and some have a digit."""
DIGITS = SHORT | {"regex": "[a-d]{1,9}[1-3]"}


def by_length(samples):
    return sorted(samples, key=lambda sample: len(sample.token_ids))


def likelihood(sample, count=None):
    return statistics.fmean(each.logprob for each in sample.logprobs[:count])


@pytest.mark.parametrize("weighted", [False, True])
def test_a_vote_ends_early_with_the_answer_of_the_full_count(model, weighted):
    finished = []
    for seed in range(8):
        samples, votes = by_length(model.generate(PROMPT, n=9, seed=seed, logprobs=0, **DIGITS)), Counter()
        for each in samples:
            votes[each.text[-1]] += math.exp(likelihood(each)) if weighted else 1
        found = model.search(PROMPT, "vote", n=9, answer=r"(\d)", weighted=weighted, seed=seed, **DIGITS)
        assert found.answer == votes.most_common(1)[0][0] == found.text[-1] and found.logprobs is None
        assert Counter(x.text for x in found.candidates) == Counter(x.text for x in samples[: len(found.candidates)])
        finished.append(len(found.candidates))
    assert weighted or min(finished) < 9


def test_a_unanimous_vote_needs_half(model):
    assert len(model.search(PROMPT, n=8, answer=lambda _: 42, seed=0, **SHORT).candidates) == 4


@pytest.mark.parametrize("strategy", ["vote", "best", "first", "mbr", "beam"])
def test_no_answer_is_none(model, strategy):
    found = model.search(PROMPT, strategy, n=3, answer="absent", seed=0, **SHORT)
    assert found.answer is None and len(found.candidates) == 3


@pytest.mark.parametrize(
    ("answer", "expected"),
    [(r"\d+", "34"), (r"x(\d)|y(\d)", "3"), (re.compile(r"(?<=x)\d"), "1"), (r"\d*", "34"), (str.upper, "X12 Y34.")],
)
def test_what_counts_as_an_answer(model, answer, expected):
    assert model.search(PROMPT, "first", n=1, answer=answer, regex=r"x12 y34\.").answer == expected


@pytest.mark.parametrize("seed", range(4))
def test_first_is_the_shortest_or_the_shortest_with_an_answer(model, seed):
    samples = by_length(model.generate(PROMPT, n=6, seed=seed, **SHORT))
    assert model.search(PROMPT, "first", n=6, seed=seed, **SHORT).token_ids == samples[0].token_ids
    samples = by_length(model.generate(PROMPT, n=6, seed=seed, **DIGITS))
    expected = next((each for each in samples if each.text[-1] != "1"), samples[0])
    assert model.search(PROMPT, "first", n=6, answer="[23]", seed=seed, **DIGITS).text == expected.text


@pytest.mark.parametrize("n", [8, 40])
def test_best_drops_half_at_each_checkpoint(model, n):
    """40 are more than have slots at once."""
    options = {"temperature": 1, "ignore_eos": True, "seed": 3, "n": n, "max_new_tokens": 10}
    samples = kept = model.generate(PROMPT, logprobs=0, **options)
    for count in (4, 8):
        kept = sorted(kept, key=lambda each, count=count: -likelihood(each, count))[: len(kept) // 2]
    found = model.search(PROMPT, "best", checkpoint=4, **options)
    assert [x.token_ids for x in found.candidates] == [x.token_ids for x in sorted(kept, key=likelihood)[::-1]]
    everything = model.search(PROMPT, "best", checkpoint=4, keep=1, score=lambda text: np.float32(len(text)), **options)
    assert len(everything.candidates) == n and everything.score == max(len(each.text) for each in samples)


def test_mbr_takes_the_sample_most_like_the_others(model):
    def vector(sample):
        ids = sample.token_ids
        return Counter(tuple(ids[i : i + n]) for n in (1, 2, 3) for i in range(len(ids) - n + 1))

    def cosine(a, b):
        return sum(a[key] * b[key] for key in a) / math.hypot(*a.values()) / math.hypot(*b.values())

    vectors = list(map(vector, model.generate(PROMPT, n=7, seed=0, **DIGITS)))
    scores = [sum(cosine(a, b) for b in vectors if b is not a) / 6 for a in vectors]
    found = model.search(PROMPT, "mbr", n=7, seed=0, **DIGITS)
    assert [each.score for each in found.candidates] == pytest.approx(sorted(scores, reverse=True))


@pytest.mark.parametrize(
    ("strategy", "own"), [("vote", {"answer": "[a-d]"}), ("best", {"checkpoint": 3}), ("first", {})]
)
def test_drafts_threads_and_scarce_memory_change_nothing(artifact, model, strategy, own, cheap_steps):
    def texts(model, **more):
        return [x.text for x in model.search(PROMPT, strategy, n=6, seed=5, **own, **DIGITS, **more).candidates]

    expected, drafted = texts(model, speculate=False), infopt.load(artifact, draft=artifact)
    assert texts(infopt.load(artifact, cache_memory=64 * model.engine.executor.entry_bytes)) == expected
    with ThreadPoolExecutor(3) as threads:
        assert list(threads.map(texts, [drafted] * 3)) == [expected] * 3


def test_recurrent_state_is_paused_and_resumed(tmp_path, cheap_steps):
    infopt.optimize(tiny_of("delta rule", initializer_range=0.1), "none", backend="ort").save(tmp_path)
    model, options = infopt.load(tmp_path, draft=tmp_path), {"temperature": 1, "n": 4, "seed": 0, "max_new_tokens": 9}
    found = model.search(random_ids(20), "best", checkpoint=2, **options).candidates
    samples = [each.token_ids for each in model.generate(random_ids(20), speculate=False, **options)]
    assert len(found) == 2 and all(each.token_ids in samples for each in found)


def test_a_function_may_use_the_model(model):
    found = model.search(PROMPT, "best", n=3, score=lambda _: model.logits([5, 6])[0, 0], seed=0, **SHORT)
    assert found.score == model.logits([5, 6])[0, 0]


@pytest.mark.parametrize(("strategy", "name"), [("vote", "answer"), ("best", "score")])
@pytest.mark.parametrize("error", [ZeroDivisionError, KeyboardInterrupt])
def test_an_exception_reaches_the_caller_and_frees_every_slot(model, strategy, name, error):
    def fail(_):
        raise error

    with pytest.raises(error):
        model.search(PROMPT, strategy, seed=0, **{name: fail}, **{"checkpoint": 2} if name == "score" else {}, **DIGITS)
    stats = model.engine.statistics()
    assert stats.running == stats.waiting == 0 and not model.engine._scheduler.slots._paused
    model.reset()
    assert model.engine.statistics().cache_bytes == 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"strategy": "votes"}, "Did you mean 'vote'"),
        ({"strategy": len}, "must be a name"),
        ({"answer": "(a"}, r"missing \)"),
        ({"answer": "(?<=a)b"}, "no lookarounds"),
        ({"answer": "(a{1000}){1000}"}, "Bad answer"),
        ({"answer": "a" * 2000}, "1,024 characters"),
        ({"answer": "\ud800"}, "Bad answer"),
        ({"answer": 5}, "a regex or a function"),
        ({"n": 129}, "n=129"),
        ({"strategy": "beam", "n": 65}, "n=65"),
        ({"temperature": 0}, "all attempts"),
        ({"score": len}, "option 'score'"),
        ({"num_beams": 2}, "part of another strategy"),
    ],
)
def test_bad_options_are_refused_before_any_step(model, options, message, monkeypatch):
    monkeypatch.setattr(model.engine, "submit", lambda *_: pytest.fail("it was started"))
    with pytest.raises(UsageError, match=message):
        model.search(PROMPT, **options)


def test_a_score_that_is_no_number_and_a_regex_that_takes_too_long(model, monkeypatch):
    with pytest.raises(UsageError, match="must give a number, not None"):
        model.search(PROMPT, "best", n=2, score=lambda _: None, **SHORT)
    assert model.search(PROMPT, n=1, answer="(a+)+b", regex="a{60}", max_new_tokens=60).answer is None
    monkeypatch.setattr("infopt.runtime.search.answers.MAX_SECONDS", -1)
    with pytest.raises(UsageError, match="was stopped"):
        model.search(PROMPT, n=1, answer="a", regex="aa")


def test_calls_are_voted_on(scripted):
    rome, oslo = (hermes_call("weather", f'{{"city": "{city}"}}') for city in ("Rome", "Oslo!"))
    model = scripted("hermes", rome, oslo, oslo)
    found = model.search([{"role": "user", "content": "Weather?"}], n=3, tools=[WEATHER], temperature=0.01)
    assert found.tool_calls[0].arguments == {"city": "Oslo!"} and found.score == 2
