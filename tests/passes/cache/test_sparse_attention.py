"""The oracle is the source model, with an attention function that chooses its pages a token at a time."""

import numpy as np
import pytest
import torch
from transformers import AttentionInterface

import infopt
from infopt.artifact.programs import read_program
from infopt.errors import UsageError
from infopt.ir import ops
from infopt.runtime.executor import Span
from tests.conftest import record
from tests.tiny import assert_close, random_ids, source_logits, tiny_model, tiny_of, tiny_tokenizer

CONTEXT, PAGES, READ = 800, 2, 383
IDS = random_ids(700)
SMALL = {"max_position_embeddings": CONTEXT, "num_hidden_layers": 2}


def sparse(source, passes="", **given):
    return infopt.optimize(source, f"sparse-attention:tokens=64{passes}", calibration=[random_ids(60, 1)], **given)


def program_of(model):
    return read_program(model.engine.artifact.folder)


def visible(queries, keys, spread):
    """Of the keys so far, those that one token's group of queries reads."""
    seen, candidates = np.ones(len(keys), bool), range(1, (len(keys) - 256) // 32)
    if len(candidates) > PAGES:
        columns = np.argsort(-np.linalg.norm(queries, axis=0) * spread)[: len(spread) // 4]
        scores = queries[:, columns] @ keys[:, columns].T
        best = np.exp([scores[:, 32 * page : 32 * page + 32].max(1) for page in candidates])
        for index in np.argsort((best / best.sum(0)).sum(1))[:-PAGES]:
            seen[32 * candidates[index] : 32 * candidates[index] + 32] = False
    return seen


def choosing_pages(source, program):
    spreads = [program.resolve(node)["spread"].dense().numpy() for node in program.nodes(ops.attention)]

    def attend(module, query, key, value, mask, scaling, **_):
        queries, result = query[0].unflatten(0, (key.shape[1], -1)) * scaling, torch.empty_like(query[0])
        for head, spread in enumerate(spreads[module.layer_idx].reshape(key.shape[1], -1)):
            for token in range(query.shape[2]):
                own, keys, values = queries[head, :, token], key[0, head, : token + 1], value[0, head, : token + 1]
                seen = visible(own.double().numpy(), keys.double().numpy(), spread)
                result.view_as(queries)[head, :, token] = (own @ keys[seen].T).softmax(-1) @ values[seen]
        return result.transpose(0, 1)[None], None

    AttentionInterface.register("pages", attend)
    source.config._attn_implementation = "pages"
    return source


def share_close(found, expected, tolerance=1e-3):
    """Of the tokens. At a near tie, a token may choose another page."""
    return (abs(np.asarray(found) - expected).max(-1) < tolerance * expected.std()).mean()


@pytest.fixture(scope="module")
def source():
    return tiny_model(**SMALL)


@pytest.fixture(scope="module")
def model(source):
    return sparse(source, tokenizer=tiny_tokenizer())


@pytest.mark.parametrize("heads", [{}, {"num_attention_heads": 8, "num_key_value_heads": 1, "head_dim": 24}])
def test_the_kernels_and_the_definition_read_the_pages_that_score_highest(model, heads):
    source = tiny_model(**SMALL | heads)
    model, dense = sparse(source) if heads else model, source_logits(source, IDS)
    expected = source_logits(choosing_pages(source, program := program_of(model)), IDS)
    assert share_close(model.logits(IDS), expected) > 0.98
    assert share_close(program.run(torch.tensor(IDS))[1], expected) > 0.98
    assert_close(model.logits(IDS[:READ]), dense[:READ])
    assert share_close(expected[READ:], dense[READ:]) < 0.1


@pytest.mark.parametrize("cache", ["float32", "int8"])
def test_trees_batches_and_shared_prefixes_change_no_bit(source, model, cache):
    model = sparse(source, ",compress-kv") if cache == "int8" else model
    expected, rng = model.logits(IDS), np.random.default_rng(0)
    model.reset()
    executor, start = model.engine.executor, 340
    for first in (0, 170):
        executor.step([Span(0, IDS[first : first + 170])])
    for depth in (45, 1, 7, 120, 31, 2, 100):
        # Each true token comes after a wrong sibling. Another sequence shares the prefix, and goes its own way.
        executor.copy_prefix(0, 1, start - int(rng.integers(40)))
        tokens = [token for true in IDS[start : start + depth] for token in (9, true)]
        tree = Span(0, tokens, range(1, 2 * depth, 2), [index - 1 - index % 2 for index in range(2 * depth)])
        found = executor.step([Span(1, random_ids(5, depth)), tree]).logits[1:]
        np.testing.assert_array_equal(found, expected[start : start + depth])
        executor.keep(0, [*range(start), *range(start + 1, start + 2 * depth, 2)])
        start += depth
    np.testing.assert_array_equal(executor.step([Span(0, IDS[start : start + 1])]).logits[0], expected[start])
    executor.clear()
    # Rounding to int8 moves some choices, but far fewer than leaving out the keys' scales would.
    assert share_close(expected[READ:], program_of(model).run(torch.tensor(IDS))[1][READ:].numpy(), 0.3) > 0.7


def test_drafts_and_threads_change_no_token_and_a_reply_is_reused(model):
    prompt, options = IDS[:100] * 5, {"temperature": 0, "ignore_eos": True}
    drafted = model.generate(prompt, 60, **options)
    assert model.generate(prompt + drafted.token_ids, 1).stats.cached_tokens == 559
    alone = infopt.load(model.engine.artifact.folder, threads=1)
    assert alone.generate(prompt, 60, speculate=False, **options).token_ids == drafted.token_ids


def test_a_column_that_is_large_in_the_queries_and_small_in_the_keys_is_not_preferred():
    """Scaling a pair of rotary columns up in the queries and down in the keys gives the same model."""
    plain, scaled = tiny_model(**SMALL), tiny_model(**SMALL)
    for attention in (layer.self_attn for layer in scaled.model.layers):
        attention.q_proj.weight[::4] *= 64
        attention.k_proj.weight[::4] /= 64
    assert share_close(sparse(scaled).logits(IDS), sparse(plain).logits(IDS)) == 1


@pytest.mark.parametrize("kind", ["gemma2", "convolution"])
def test_only_attention_over_the_whole_context_is_made_sparse(kind):
    model = sparse(tiny_model(kind, **SMALL) if kind == "gemma2" else tiny_of(kind, **SMALL))
    assert record(model)["layers"] == 1
    assert share_close(model.logits(IDS), program_of(model).run(torch.tensor(IDS))[1].numpy()) > 0.98


def test_its_kl_is_measured_on_texts_that_are_long_enough(source, model):
    assert record(model)["kl_context"] == 2 * READ and record(model)["added_kl"] > 0.001
    text = "".join(chr(32 + token % 95) for token in random_ids(900))
    quality = infopt.evaluate(model, text, reference=source)
    assert quality.tokens == READ and quality.kl_mean > 0.001


def test_a_backend_without_the_kernel_says_so_and_attends_to_everything(source, model, caplog):
    found = infopt.load(model.engine.artifact.folder, backend="ort").logits(IDS[:450])
    assert "'sparse-attention' changes nothing there" in caplog.text
    assert_close(found, source_logits(source, IDS[:450]), 0.1)


@pytest.mark.parametrize(
    ("family", "passes", "message"),
    [
        ("llama", "sparse-attention", "would skip nothing: a token reads up to 1,343, and the cache holds 800"),
        ("llama", "sparse-attention:tokens=64,compress-kv:tokens=300", "the cache holds 300"),
        ("llama", "sparse-attention:tokens=100", "multiple of 32"),
        ("llama", "sparse-attention:columns=0", "columns"),
        ("mistral", "sparse-attention:tokens=64", "nothing to do"),
        ("bloom", "sparse-attention:tokens=64", "nothing to do"),
    ],
)
def test_bad_options_and_models_are_refused_before_any_work(family, passes, message):
    with pytest.raises(UsageError, match=message):
        infopt.optimize(tiny_model(family, **SMALL), passes)
