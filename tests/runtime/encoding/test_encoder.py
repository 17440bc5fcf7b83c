"""What `embed` and `rerank` do with their input."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import infopt
from infopt.errors import UsageError
from tests.tiny_encoders import CONTEXT, encoder_tokenizer, texts_of


@pytest.mark.parametrize("passes", ["none", "quantize:bits=8"])
def test_a_text_has_the_same_bits_in_any_batch(embedder, passes):
    model = infopt.optimize(embedder.with_name("source"), passes)
    texts = texts_of(*np.random.default_rng(0).integers(0, 150, 30))
    assert np.array_equal(model.embed(texts), np.stack([model.embed(text) for text in texts]))


def test_pairs_are_cut_as_the_tokenizer_cuts_them(reranker):
    inputs, tokenizer = infopt.load(reranker).encoder("rerank").inputs, encoder_tokenizer()

    @settings(derandomize=True, deadline=None, max_examples=60)
    @given(st.integers(1, 2 * CONTEXT), st.integers(1, 2 * CONTEXT))
    def check(first, second):
        query, document = texts_of(first, second)
        (found,) = inputs.pairs(query, [document])
        expected = tokenizer(query, document, truncation=True, max_length=CONTEXT)
        assert (found.ids, found.token_types) == (expected["input_ids"], expected["token_type_ids"])
        assert found.was_cut == (first + second + 3 > CONTEXT)

    check()


def test_a_cut_gets_a_notice_and_nothing_gives_nothing(embedder, reranker, caplog):
    model = infopt.load(embedder)
    assert model.embed([]).shape == (0, 64) and infopt.load(reranker).rerank("w1", []).shape == (0,)
    model.embed(texts_of(3, CONTEXT - 2))
    assert not caplog.text
    model.embed(texts_of(3, CONTEXT - 1))
    assert f"1 of 2 texts was past the model's limit of {CONTEXT} tokens" in caplog.text


def test_a_prompt_goes_before_each_text(embedder):
    model = infopt.load(embedder)
    for options in ({"prompt_name": "query"}, {"prompt": "query "}):
        assert np.array_equal(model.embed("w1", **options), model.embed("query w1"))
    with pytest.raises(UsageError, match="query"):
        model.embed("w1", prompt_name="quarry")


def test_the_wrong_method_names_the_right_one(embedder, reranker, model):
    for use, cause in [
        (lambda: infopt.load(embedder).generate("w1"), "Use `embed`"),
        (lambda: infopt.load(reranker).embed(["w1"]), "Use `rerank`"),
        (lambda: model.rerank("a", ["b"]), "Use `generate`"),
        (lambda: infopt.load(embedder).embed([None]), "must be a string"),
        (lambda: infopt.load(embedder).embed([[10**6]]), "must lie between"),
        (lambda: infopt.load(reranker).rerank("w1", "w2"), "must be a list"),
    ]:
        with pytest.raises(UsageError, match=cause):
            use()
