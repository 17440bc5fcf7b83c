import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import generation

from infopt.errors import UsageError
from infopt.runtime.decoding.options import GenerationOptions
from infopt.runtime.decoding.sampling import Sampler


@settings(derandomize=True, deadline=None, max_examples=200)
@given(
    seed=st.integers(0, 1000),
    temperature=st.sampled_from([0.3, 1.0, 2.5]),
    top_k=st.sampled_from([0, 1, 7, 500]),
    top_p=st.sampled_from([0.05, 0.6, 0.95, 1.0]),
    min_p=st.sampled_from([0.0, 0.1]),
    repetition_penalty=st.sampled_from([1.0, 1.4]),
)
def test_the_distribution_is_that_of_transformers(seed, **options):
    rng = np.random.default_rng(seed)
    logits, history = 2 * rng.standard_normal(200).astype("f4"), rng.integers(200, size=30).tolist()
    steps = [
        generation.RepetitionPenaltyLogitsProcessor(options["repetition_penalty"]),
        generation.TemperatureLogitsWarper(options["temperature"]),
        generation.TopKLogitsWarper(options["top_k"] or 200),
        generation.TopPLogitsWarper(options["top_p"]),
        generation.MinPLogitsWarper(options["min_p"]),
    ]
    expected = generation.LogitsProcessorList(steps)(torch.tensor([history]), torch.tensor(logits)[None]).softmax(-1)[0]
    kept, probabilities = Sampler(GenerationOptions(**options)).distribution(logits, history)
    np.testing.assert_allclose(np.bincount(kept, probabilities, 200), expected, atol=1e-5)


def test_top_n_sigma_keeps_the_same_tokens_at_any_temperature():
    logits = np.array([10, 9, 6, 0, 0, 0, 0, 0], "f4")  # Their standard deviation is 4.17.
    for temperature in (0.5, 5):
        sampler = Sampler(GenerationOptions(temperature=temperature, top_n_sigma=0.9))
        assert sampler.distribution(logits, [])[0].tolist() == [0, 1]


def test_draws_follow_the_distribution():
    sampler, wanted = Sampler(GenerationOptions(temperature=1, seed=0)), np.array([0.5, 0.3, 0.15, 0.05])
    draws = [sampler.choose(np.log(wanted).astype("f4"), np.array([3, 2, 1, 0]), []) for _ in range(5000)]
    np.testing.assert_allclose(np.bincount(draws)[::-1] / 5000, wanted, atol=0.02)


def test_draws_reach_every_part_of_a_large_vocabulary():
    sampler, logits = Sampler(GenerationOptions(temperature=1, seed=0)), np.full(1000, -200, "f4")
    wanted = {0: 0.1, 255: 0.2, 256: 0.3, 300: 0.15, 999: 0.25}
    logits[list(wanted)] = np.log(list(wanted.values()))
    tokens, counts = np.unique([sampler.choose(logits, None, []) for _ in range(5000)], return_counts=True)
    assert tokens.tolist() == list(wanted)
    np.testing.assert_allclose(counts / 5000, list(wanted.values()), atol=0.02)


@settings(derandomize=True, deadline=None, max_examples=300)
@given(
    history=st.lists(st.integers(0, 3), min_size=3, max_size=9),
    min_length=st.integers(0, 8),
    no_repeat_ngram_size=st.integers(1, 5),
    suppress_tokens=st.lists(st.integers(0, 6), max_size=2),
    begin_suppress_tokens=st.lists(st.integers(0, 6), max_size=2),
    bad_words_ids=st.lists(st.lists(st.integers(0, 4), min_size=1, max_size=4), max_size=5),
)
def test_banned_tokens_are_those_of_transformers(history, **options):
    logits, options["bad_words_ids"] = np.linspace(0, 1, 10, dtype="f4"), [*options["bad_words_ids"], [8]]
    steps = [
        generation.NoRepeatNGramLogitsProcessor(options["no_repeat_ngram_size"]),
        generation.NoBadWordsLogitsProcessor(options["bad_words_ids"], [4]),
        generation.MinLengthLogitsProcessor(options["min_length"], [4]),
        generation.SuppressTokensLogitsProcessor(options["suppress_tokens"]),
        generation.SuppressTokensAtBeginLogitsProcessor(options["begin_suppress_tokens"], 3),
    ]
    expected = generation.LogitsProcessorList(steps)(torch.tensor([history]), torch.tensor(logits)[None]).softmax(-1)[0]
    sampler = Sampler(GenerationOptions(temperature=1, eos_token_id=4, **options), prompt_length=3)
    np.testing.assert_allclose(np.bincount(*sampler.distribution(logits, history), 10), expected, atol=1e-6)


@pytest.mark.filterwarnings("error")
@settings(derandomize=True, deadline=None, max_examples=300)
@given(
    st.dictionaries(
        st.sampled_from(["temperature", "top_p", "min_p", "top_n_sigma", "repetition_penalty"]),
        st.sampled_from([5e-324, 1e-45, 1e-9, 1, 1e9, 1e39, 1e308]),
    )
)
def test_extreme_options_are_refused_at_once_or_work(given):
    try:
        options = GenerationOptions(**{"temperature": 1} | given, suppress_tokens=[0], seed=0)
    except UsageError as error:
        assert any(name in str(error) for name in given)
    else:
        assert Sampler(options).choose(np.array([90, 80, -70, 0], "f4"), None, [1, 2]) in (1, 2, 3)


def test_banning_every_token_is_an_error():
    with pytest.raises(UsageError, match="No token is left"):
        Sampler(GenerationOptions(no_repeat_ngram_size=1)).choose(np.zeros(2, "f4"), None, [0, 1])


def test_penalties_count_the_output_alone_and_add_to_the_bias():
    logits, history = np.linspace(-1, 1, 6, dtype=np.float32), [0, 0, 1, 2, 2, 2]
    options = GenerationOptions(temperature=1, presence_penalty=0.5, frequency_penalty=0.25, logit_bias={"2": 3, 5: -1})
    _, found = Sampler(options, prompt_length=2).distribution(logits, history)
    expected = torch.tensor(logits) + torch.tensor([0, -0.5 - 0.25, -0.5 - 3 * 0.25 + 3, 0, 0, -1])
    np.testing.assert_allclose(found, expected.softmax(0), rtol=1e-5)
