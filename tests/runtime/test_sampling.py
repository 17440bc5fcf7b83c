import numpy as np
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import generation

from infopt.runtime.sampling import GenerationOptions, Sampler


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
