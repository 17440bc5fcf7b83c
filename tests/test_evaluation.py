import pytest
import torch
from torch.distributions import Categorical, kl_divergence

import infopt
from infopt.errors import UsageError
from tests.tiny import tiny_model, tiny_tokenizer

TEXT = "The quick brown fox jumps over the lazy dog. " * 14


def test_a_float_artifact_is_no_distance_from_its_source(model):
    quality = infopt.evaluate(model, TEXT)
    assert (quality.windows, quality.tokens, quality.top1_agreement) == (2, 256, 1)
    assert abs(quality.kl_mean) < 1e-6 and quality.perplexity == pytest.approx(quality.reference_perplexity, rel=1e-4)


def test_figures_are_those_of_torch(model, llama):
    other, ids = tiny_model(seed=1), torch.tensor(tiny_tokenizer()(TEXT).input_ids)
    ours, theirs = (Categorical(logits=each(ids[:512].view(2, 256)).logits[:, 128:]) for each in (llama, other))
    divergence, following = kl_divergence(theirs, ours), ids[1:513].view(2, 256)[:, 128:]
    quality = infopt.evaluate(model, TEXT, reference=other)
    found = [quality.kl_mean, quality.kl_standard_error, quality.kl_p99, quality.perplexity]
    half_gap, perplexity = divergence.mean(1).diff().abs() / 2, (-ours.log_prob(following)).mean().exp()
    assert found == pytest.approx(
        [float(x) for x in (divergence.mean(), half_gap, divergence.quantile(0.99), perplexity)], rel=2e-3
    )


@pytest.mark.parametrize("vocabulary", [100, 400])
def test_a_reference_with_another_vocabulary_is_refused(model, vocabulary):
    with pytest.raises(UsageError, match="vocabulary of 300"):
        infopt.evaluate(model, TEXT, reference=tiny_model(vocab_size=vocabulary))


def test_too_little_text_is_refused(model):
    with pytest.raises(UsageError, match="too few"):
        infopt.evaluate(model, "Hi")
