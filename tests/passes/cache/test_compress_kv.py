"""The oracle is the source model, with its cache rounded or cut by the test."""

import numpy as np
import pytest
import torch
from infopt.passes.cache.key_outliers import narrow_caches
from scipy.stats import zscore
from transformers import DynamicCache

import infopt
from infopt.capture import capture
from infopt.errors import UsageError
from infopt.ir import ops, sublayers
from infopt.runtime.executor import Span
from tests.backends.cuda.rehearsal import rehearsal
from tests.conftest import record
from tests.tiny import DATA, assert_close, random_ids, relative_error, source_logits, tiny_model

IDS = random_ids(100)


def compressed(source, options="", **given):
    return infopt.optimize(source, f"compress-kv{options}", calibration=[random_ids(60, 1)], **given)


class RoundedCache(DynamicCache):
    def update(self, keys, values, *rest, **named):
        scales = (x.abs().amax(-1, keepdim=True) / 127 for x in (keys, values))
        rounded = ((x / scale).round() * scale for x, scale in zip((keys, values), scales, strict=True))
        return super().update(*rounded, *rest, **named)


@pytest.mark.parametrize("family", ["llama", "gpt2", "gemma2"])
@torch.no_grad()
def test_the_cache_is_rounded_to_int8_and_nothing_else_changes(family):
    model = compressed(source := tiny_model(family))
    exact, rounded = (source(torch.tensor([IDS]), cache=x).logits[0].numpy() for x in (None, RoundedCache()))
    # A number on the edge between two levels may go either way, so a few differences are allowed.
    assert np.median(abs(model.logits(IDS) - rounded)) < 0.5 * np.median(abs(exact - rounded))
    found = record(model)
    assert 0 < found["added_kl"] < 0.01 and found["bytes_per_token_after"] < 0.33 * found["bytes_per_token_before"]


def test_a_tree_and_a_kept_path_are_exact_in_int8(llama):
    executor = (model := compressed(llama))._executor
    expected = model.logits(IDS[:61])
    executor.step([Span(0, IDS[:29])])
    tokens = [token for true in IDS[29:60] for token in (9, true)]
    parents = [index - 1 - index % 2 for index in range(len(tokens))]
    np.testing.assert_array_equal(executor.step([Span(0, tokens, range(1, 62, 2), parents)]).logits, expected[29:60])
    executor.keep(0, [*range(29), *range(30, 91, 2)])
    np.testing.assert_array_equal(executor.step([Span(0, IDS[60:61])]).logits, expected[60:])


def worth(cache, chunk, lag):
    keys, values = (torch.cat([getattr(layer, part)[0] for layer in cache.layers]) for part in ("keys", "values"))
    following = values[:, None, chunk[-1] + 1 :][:, :, :lag]
    likeness = torch.cosine_similarity(values[:, chunk, None], following, dim=-1).amax(-1).mean(0)
    own = -zscore(zscore(keys[:, chunk].norm(dim=-1).numpy(), axis=1).mean(0)) - zscore(likeness.numpy())
    reach = len(chunk) // 8
    return [own[max(index - reach, 0) : index + reach + 1].mean() for index in range(len(chunk))]


@torch.no_grad()
def within_budget(source, ids, tokens=32, first=4, recent=16, lag=8):
    """The last token's logits, and the positions that are left."""
    cache, kept, scores = DynamicCache(), [], {}
    for position, token in enumerate(ids):
        if len(kept) == tokens:
            new = [entry for entry in range(first, tokens - recent) if kept[entry] not in scores]
            for chunk in torch.tensor(new).split(lag):
                scores |= {kept[entry]: own for entry, own in zip(chunk, worth(cache, chunk, lag), strict=True)}
            dropped = sorted(kept[first:-recent], key=scores.get)[:lag]
            entries = [entry for entry, own in enumerate(kept) if own not in dropped]
            for layer in cache.layers:
                layer.keys, layer.values = layer.keys[:, :, entries], layer.values[:, :, entries]
            kept = [kept[entry] for entry in entries]
        logits = source(torch.tensor([[token]]), position_ids=torch.tensor([[position]]), cache=cache).logits
        kept.append(position)
    return logits[0].numpy(), kept


@pytest.fixture(scope="module")
def budgeted(llama, tmp_path_factory):
    compressed(llama, ":bits=16:tokens=32").save(folder := tmp_path_factory.mktemp("budget") / "tiny")
    return folder


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("backend", ["tvm", "ort"])
def test_a_budget_keeps_the_entries_that_score_highest(budgeted, llama, backend, device):
    expected, kept = within_budget(llama, IDS[:60])
    with rehearsal():
        model = infopt.load(budgeted, backend=backend, device=device)
        np.testing.assert_allclose(model.logits(IDS[:60], last=1), expected, atol=0.03)
        model.generate(IDS[:60], 1)
    assert model._executor._positions[0].tolist() == kept != [*range(4), *range(64 - len(kept), 60)]


def test_a_budget_has_its_kl_measured_past_it_and_lets_a_long_context_fit_little_memory(budgeted):
    model = infopt.load(budgeted)
    assert record(model)["kl_context"] == 64 and record(model)["added_kl"] > 0.001
    small = infopt.load(budgeted, cache_memory=32 * model._executor.entry_bytes)
    assert len(small.generate(IDS, 150, ignore_eos=True).token_ids) == 150


def test_a_backend_without_an_int8_cache_says_so(llama, caplog):
    found = record(compressed(llama, backend="ort"))
    assert "does not shrink" in caplog.text and found["bytes_per_token_after"] == found["bytes_per_token_before"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (":bits=4", "Choices: 16, 8"),
        (":recent=9", "need tokens="),
        (":tokens=256", "evict nothing"),
        (":tokens=64:recent=60", "48 at most"),
    ],
)
def test_bad_options_are_refused_early(llama, options, message, no_calibration):
    with pytest.raises(UsageError, match=message):
        compressed(llama, options)


def qwen2(bias, theta=1e6, context=256):
    """With a bias in both columns of each head's slowest rotary pair, in the first of two layers."""
    rope = {"rope_type": "default", "rope_theta": theta}
    sizes = {"num_hidden_layers": 2, "max_position_embeddings": context, "layer_types": ["full_attention"] * 2}
    source = tiny_model("qwen2", rope_parameters=rope, **sizes)
    source.model.layers[0].self_attn.k_proj.bias.view(2, 2, 8)[..., -1] += bias
    return source


@pytest.mark.parametrize(("theta", "context", "wider"), [(1e6, 256, []), (1e4, 2048, [0])])
def test_a_large_bias_in_the_keys_costs_no_accuracy_at_any_position(theta, context, wider):
    source, unbiased, ids = qwen2(300, theta, context), qwen2(0, theta, context), random_ids(context)
    model = infopt.optimize(source, "compress-kv", calibration=DATA[:4])
    ours = model.logits(ids), source_logits(source, ids)
    usual = unbiased(torch.tensor([ids]), cache=RoundedCache()).logits[0], source_logits(unbiased, ids)
    for part in (slice(128), slice(-128, None)):
        assert relative_error(*(x[part] for x in ours)) < 1.3 * relative_error(*(x[part] for x in usual))
    assert record(model)["wider_layers"] == wider


def test_a_large_bias_in_the_keys_of_a_quantized_artifact(tmp_path):
    infopt.optimize(source := qwen2(300), backend="ort").save(folder := tmp_path / "before")
    before, after, exact = infopt.load(folder), compressed(folder), source_logits(source, IDS)
    assert relative_error(after.logits(IDS), exact) < 1.2 * relative_error(before.logits(IDS), exact)
    assert record(after, 1)["wider_layers"] == []
    after.save(tmp_path / "after")
    on_ort = infopt.load(tmp_path / "after", backend="ort")
    assert relative_error(on_ort.logits(IDS), exact) < 1.2 * relative_error(before.logits(IDS), exact)


@pytest.mark.parametrize("family", ["gemma2", "phi", "opt"])
@torch.no_grad()
def test_taming_a_bias_changes_nothing_in_float(family):
    """With a soft cap, with a rotary embedding on part of a head, and with none."""
    source = tiny_model(family, num_hidden_layers=1, attention_bias=True)
    next(x for name, x in source.named_parameters() if name.endswith("k_proj.bias"))[-1] += 12
    narrow_caches(program := capture(source), "int8", DATA[:4])
    assert any(program.nodes(ops.gain)) and len(sublayers(program.main)) == 2
    assert_close(program.run(torch.tensor(IDS))[1], source_logits(source, IDS))
