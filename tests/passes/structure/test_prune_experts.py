"""The oracle is Hugging Face, configured for fewer experts a token or with a router that never chooses some."""

import pytest

import infopt
from infopt.errors import UsageError
from tests.conftest import record
from tests.tiny import DATA, MIXTURES, assert_close, random_ids, source_logits, tiny_model, tiny_of

IDS = random_ids(40)


@pytest.mark.parametrize("kind", MIXTURES)
def test_a_lower_top_k_is_that_of_the_config(kind):
    model = infopt.optimize(tiny_of(kind), "prune-experts:top_k=2", backend="ort", calibration=DATA[:3])
    assert_close(model.logits(IDS), source_logits(tiny_of(kind, num_experts_per_tok=2), IDS), 1e-3)
    assert record(model)["bytes_saved"] > 0.05


def test_the_experts_that_add_least_are_dropped():
    source, useless = tiny_of("biases and clamps"), [[1, 6], [0, 3]]
    for layer, experts in zip(source.model.layers, useless, strict=True):
        layer.mlp.experts.down_proj[experts] *= 0.01
        layer.mlp.experts.down_proj_bias[experts] *= 0.01
    model = infopt.optimize(source, "prune-experts", backend="ort", calibration=DATA[:6])
    assert record(model)["dropped"] == useless
    routing = model.engine.executor.signature.routing
    assert routing.experts == 2 * 6 * 3 * 32 * 64 * 4 == 2 * routing.chosen
    for layer, experts in zip(source.model.layers, useless, strict=True):
        layer.mlp.router.bias[experts] = -1e9
    assert_close(model.logits(IDS), source_logits(source, IDS), 1e-3)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("ratio=0.7", "leaves 2 of 8 experts.*the 3 that a token uses"),
        ("ratio=0.01", "leaves 8 of 8"),
        ("top_k=3", "below the 3 experts"),
    ],
)
def test_what_cannot_be_met_is_refused_before_any_work(options, cause, no_calibration):
    with pytest.raises(UsageError, match=cause):
        infopt.optimize(tiny_of("softmax"), f"prune-experts:{options}")


def test_a_dense_model_is_refused(no_calibration):
    with pytest.raises(UsageError, match="no routed experts"):
        infopt.optimize(tiny_model(num_hidden_layers=1), "prune-experts")
