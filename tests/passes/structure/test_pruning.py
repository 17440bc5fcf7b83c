"""`prune-heads` and `prune-mlp`. The oracle is the source model with the same parts masked."""

import itertools

import numpy as np
import pytest
from infopt.passes.structure.pruning.quota import cheapest, reachable

import infopt
from infopt.artifact.programs import read_program
from infopt.errors import UsageError
from tests.conftest import BACKENDS, record
from tests.tiny import DATA, assert_close, divergence, random_ids, source_logits, tiny_model

IDS = random_ids(60)


def mask_like(source, program):
    """Zero the columns of the source's last linears that the program no longer has."""
    for name, weight in source.named_parameters():
        if name.endswith(("o_proj.weight", "down_proj.weight")):
            kept = (weight[:, :, None] == program.weights[name].dense()[:, None]).all(0).any(1)
            assert kept.sum() == program.weights[name].shape[1]
            weight *= kept


@pytest.mark.parametrize(
    ("family", "heads", "kv_heads", "select"),
    [("qwen2", 14, 2, "effect"), ("llama", 9, 3, "effect"), ("gemma2", 4, 1, "magnitude"), ("qwen3", 4, 4, "effect")],
)
def test_pruning_is_masking_with_smaller_weights(family, heads, kv_heads, select, tmp_path):
    sizes = {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "hidden_size": 8 * heads}
    source, options = tiny_model(family, intermediate_size=150, **sizes), f"ratio=0.4:repair=false:select={select}"
    model = infopt.optimize(source, f"prune-mlp:{options},prune-heads:{options}", backend="ort", calibration=DATA)
    model.save(tmp_path)
    assert sum(record(model, 0)["heads"]) == 4 * heads - round(0.4 * 4 * heads)
    assert abs(sum(widths := record(model, 1)["widths"]) - 0.6 * 600) < 16
    assert all(width % 32 == 0 or width == 150 for width in widths)
    mask_like(source, read_program(tmp_path))
    for backend in BACKENDS:
        assert_close(infopt.load(tmp_path, backend=backend).logits(IDS), source_logits(source, IDS), 5e-4)


def test_heads_are_ranked_by_effect_across_layers_and_a_group_takes_its_cache():
    source = tiny_model()
    source.model.layers[1].self_attn.v_proj.weight[16:] = 0
    for name, factor in (("v_proj", 100), ("o_proj", 0.01)):  # Small weights that matter as much as ever.
        getattr(source.model.layers[2].self_attn, name).weight *= factor
    model = infopt.optimize(source, "prune-heads:ratio=0.125:repair=false", calibration=DATA)
    assert (record(model)["heads"], record(model)["kv_heads"]) == ([4, 2, 4, 4], [2, 1, 2, 2])
    assert [pool.heads for pool in model._executor._plan.pools] == [7]
    assert_close(model.logits(IDS), source_logits(source, IDS))


def test_repair_hands_a_neurons_work_to_its_twin():
    source = tiny_model(num_hidden_layers=1, intermediate_size=64).bfloat16()
    mlp = source.model.layers[0].mlp
    mlp.gate_proj.weight[32:], mlp.up_proj.weight[32:] = mlp.gate_proj.weight[:32], mlp.up_proj.weight[:32]
    mlp.down_proj.weight[:, 32:] *= 0.1
    broken, repaired = (
        infopt.optimize(source, f"prune-mlp:ratio=0.5:repair={repair}", backend="ort", calibration=DATA)
        for repair in (False, True)
    )
    assert repaired._artifact.manifest.report.bytes_per_step < 1.02 * broken._artifact.manifest.report.bytes_per_step
    expected = source_logits(source.float(), IDS)
    assert divergence(repaired.logits(IDS), expected) < 0.01 * divergence(broken.logits(IDS), expected)


def test_a_norm_across_heads_keeps_its_scale():
    source = tiny_model("olmo2", num_hidden_layers=1)
    attention = source.model.layers[0].self_attn
    for weight in (attention.q_proj.weight[32:], attention.k_proj.weight[16:], attention.v_proj.weight[16:]):
        weight.zero_()
    model = infopt.optimize(source, "prune-heads:ratio=0.5:repair=false", backend="ort", calibration=DATA)
    assert_close(model.logits(IDS), source_logits(source, IDS), 1e-3)


@pytest.mark.parametrize("seed", range(10))
def test_the_quota_is_spread_as_trying_everything_would(seed):
    rng = np.random.default_rng(seed)
    options = [[(0, 0.0), *((int(n), rng.random()) for n in rng.integers(1, 12, 3))] for _ in range(4)]
    every = [np.sum(choice, 0) for choice in itertools.product(*options)]
    possible = reachable([[n for n, _ in own] for own in options])
    assert possible == sorted({total for total, _ in every})
    count = rng.choice(possible)
    found = np.sum([own[way] for own, way in zip(options, cheapest(options, count), strict=True)], 0)
    assert found == pytest.approx([count, min(cost for total, cost in every if total == count)])


@pytest.mark.usefixtures("no_calibration")
@pytest.mark.parametrize(
    ("passes", "message"),
    [
        ("prune-heads:ratio=1.0", "less than 1"),
        ("prune-heads:ratio=0.9", "14 of the model's 16 query heads. It can remove 2 to 12"),
        ("prune-heads:ratio=0.02", "It can remove 2 to 12"),
        ("prune-mlp:ratio=0.7", "It can remove 32 to 256"),
        ("skip-layers,prune-mlp:ratio=0.01", "It can remove 32 to 256"),
        ("skip-layers:layers=0.mlp+1.mlp+2.mlp+3.mlp,prune-mlp", "has no neurons left"),
    ],
)
def test_what_cannot_be_met_is_refused(passes, message, artifact):
    with pytest.raises(UsageError, match=message):
        infopt.optimize(artifact, passes)
