"""Speculation through the public interface. A model is its own draft, so nearly every step accepts several tokens."""

import itertools

import numpy as np
import pytest
import torch
from scipy import stats

import infopt
from infopt.errors import UsageError
from infopt.runtime.request import Request
from tests.conftest import BACKENDS
from tests.tiny import random_ids, source_greedy, source_logits, tiny_model, tiny_tokenizer

PROMPT = random_ids(7, seed=1)

pytestmark = pytest.mark.usefixtures("cheap_steps")


@pytest.fixture
def drafted(artifact):
    return infopt.load(artifact, draft=artifact)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("family", ["llama", "gemma3_text"], ids=["full attention", "windows"])
def test_greedy_output_is_the_sources_in_fewer_steps(family, backend, tmp_path):
    source = tiny_model(family, tie_word_embeddings=False)
    infopt.optimize(source, "none", backend=backend).save(tmp_path)
    out = infopt.load(tmp_path, draft=tmp_path).generate(PROMPT, 40, ignore_eos=True)
    assert out.token_ids == source_greedy(source, PROMPT, 40)
    assert out.stats.steps < 20 and out.stats.drafting.accepted["model"] > 15


@pytest.fixture(scope="module")
def quantized(llama, tmp_path_factory):
    infopt.optimize(llama, "quantize:bits=4:method=rtn").save(folder := tmp_path_factory.mktemp("quantized"))
    return folder


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"repetition_penalty": 1.3},
        {"temperature": 0.5},
        {"temperature": 1, "top_k": 2},
        {"temperature": 1, "top_p": 0.3, "repetition_penalty": 1.2},
        {"temperature": 1, "min_p": 0.4},
        {"temperature": 2, "top_n_sigma": 0.4},
    ],
    ids=str,
)
def test_a_quantized_model_gives_the_same_tokens_with_and_without(options, quantized, artifact):
    model = infopt.load(quantized, draft=artifact)
    for seed in range(3):
        plain, fast = (
            model.generate(random_ids(9, seed), 60, seed=seed, ignore_eos=True, speculate=speculate, **options)
            for speculate in (False, True)
        )
        assert fast.token_ids == plain.token_ids
        assert fast.stats.steps < plain.stats.steps == 59


def test_sampled_output_has_the_sources_distribution(drafted, llama):
    expected = {(): 1.0}
    for _ in range(3):
        tops = {path: torch.tensor(source_logits(llama, [*PROMPT, *path])[-1]).topk(3) for path in expected}
        expected = {
            (*path, int(token)): expected[path] * float(share)
            for path, top in tops.items()
            for token, share in zip(top.indices, top.values.softmax(0), strict=True)
        }
    outs = [drafted.generate(PROMPT, 3, temperature=1, top_k=3, seed=seed, ignore_eos=True) for seed in range(1500)]
    counts = np.array([sum(tuple(out.token_ids) == path for out in outs) for path in expected])
    shares = np.array(list(expected.values()))
    assert sum(out.stats.steps == 1 for out in outs) > 1000
    assert stats.chisquare(counts, 1500 * shares / shares.sum()).pvalue > 0.01


def test_nothing_leaks_past_an_end_inside_a_draft(drafted):
    whole = drafted.generate("Hello", 60, ignore_eos=True)
    for count in range(1, 9):
        assert drafted.generate("Hello", count, ignore_eos=True).token_ids == whole.token_ids[:count]
        eos = whole.token_ids[count]
        assert drafted.generate("Hello", eos_token_id=eos).token_ids == whole.token_ids[: whole.token_ids.index(eos)]
    stops = [stop for index in range(3, 30) if len(stop := whole.text[index : index + 4]) == 4 and stop.isascii()]
    assert stops
    for stop in stops:
        plain, fast = (drafted.generate("Hello", stop=stop, speculate=each, ignore_eos=True) for each in (False, True))
        assert (fast.text, fast.token_ids) == (whole.text[: whole.text.index(stop)], plain.token_ids)


@pytest.mark.parametrize(("context", "draft_context"), [(64, 256), (256, 64)])
def test_drafts_stop_at_the_end_of_either_context(context, draft_context, llama, tmp_path):
    for size in (64, 256):
        infopt.optimize(llama, "none", backend="ort", max_context=size).save(tmp_path / str(size))
    model = infopt.load(tmp_path / str(context), draft=tmp_path / str(draft_context))
    for length in (55, 61, 62, 63):
        out, count = model.generate(random_ids(length), 12, ignore_eos=True), min(12, context - length)
        assert (out.token_ids, out.finish_reason) == (source_greedy(llama, random_ids(length), count), "length")


def test_the_drafters_learn_without_a_draft_model_and_reset_forgets(model):
    first, again = (model.generate(PROMPT, 60, ignore_eos=True) for _ in range(2))
    assert again.token_ids == first.token_ids and again.stats.steps < first.stats.steps / 2
    model.reset()
    assert model.generate(PROMPT, 60, ignore_eos=True).stats.steps > 2 * again.stats.steps


def test_an_interrupted_tree_leaves_no_rejected_token_in_the_cache(drafted, llama, monkeypatch):
    def interrupt(self, *arguments):
        if next(calls) == 3:
            raise KeyboardInterrupt
        return advance(self, *arguments)

    advance, calls, expected = Request.advance, itertools.count(), source_greedy(llama, PROMPT, 12)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Request, "advance", interrupt)
        drafted.generate(PROMPT, 40)
    assert drafted.generate(PROMPT + expected[:5], 7).token_ids == expected[5:]


def test_a_draft_with_another_vocabulary_is_refused_by_cause(artifact, llama, tmp_path):
    infopt.optimize(tiny_model(vocab_size=320), "none", backend="ort").save(tmp_path / "larger")
    with pytest.raises(UsageError, match=r"320 tokens.*300"):
        infopt.load(artifact, draft=tmp_path / "larger")
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens(["<tool>"])
    infopt.optimize(tiny_model(vocab_size=320), "none", backend="ort", tokenizer=tokenizer).save(tmp_path / "other")
    with pytest.raises(UsageError, match="'<tool>' is token 300 in the draft and missing in the model"):
        infopt.load(artifact, draft=tmp_path / "other")
