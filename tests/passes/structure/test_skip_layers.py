import itertools
from contextlib import ExitStack

import pytest
import torch

import infopt
from infopt.artifact.programs import read_program
from infopt.errors import UsageError
from infopt.ir import ops
from tests.conftest import BACKENDS, record
from tests.tiny import DATA, assert_close, divergence, random_ids, source_logits, tiny_model

IDS = random_ids(60)
LAST_MODULES = {
    "qwen2": ("model.layers.{}.self_attn.o_proj", "model.layers.{}.mlp.down_proj"),
    "gemma2": ("model.layers.{}.post_attention_layernorm", "model.layers.{}.post_feedforward_layernorm"),
    "gpt_neox": ("gpt_neox.layers.{}.attention.dense", "gpt_neox.layers.{}.mlp.dense_4h_to_h"),
    "phi": ("model.layers.{}.self_attn.dense", "model.layers.{}.mlp.fc2"),
    "opt": ("model.decoder.layers.{}.self_attn.out_proj", "model.decoder.layers.{}.fc2"),
}


def last_module(source, name):
    layer, kind = name.split(".")
    return source.get_submodule(LAST_MODULES[source.config.model_type][kind == "mlp"].format(layer))


def logits_without(source, names, ids=IDS):
    with ExitStack() as hooks:
        for name in names:
            hooks.enter_context(last_module(source, name).register_forward_hook(lambda _, x, y: 0 * y))
        return source(torch.atleast_2d(torch.tensor(ids))).logits.squeeze(0)


@pytest.mark.parametrize(
    ("family", "layers", "names"),
    [
        ("qwen2", "0", ["0.attn", "0.mlp"]),
        ("qwen2", "1.mlp+2.attn+3", ["1.mlp", "2.attn", "3.attn", "3.mlp"]),
        ("gemma2", "1+3.mlp", ["1.attn", "1.mlp", "3.mlp"]),
        ("gpt_neox", "0.attn+1+3.mlp", ["0.attn", "1.attn", "1.mlp", "3.mlp"]),
        ("phi", "0+2.attn+3.mlp", ["0.attn", "0.mlp", "2.attn", "3.mlp"]),
        ("opt", "0.attn+2", ["0.attn", "2.attn", "2.mlp"]),
    ],
)
def test_named_sublayers_are_gone_with_their_weights(family, layers, names, tmp_path):
    source = tiny_model(family, **{"do_layer_norm_before": False} if family == "opt" else {})
    model = infopt.optimize(source, f"skip-layers:layers={layers}:repair=false", backend="ort", calibration=DATA)
    model.save(tmp_path)
    program, kinds = read_program(tmp_path), [name.split(".")[1] for name in names]
    assert record(model)["removed"] == names
    assert len(list(program.nodes(ops.attention))) == 4 - kinds.count("attn")
    assert model._artifact.manifest.report.parameters < source.num_parameters() - 8000 * len(names)
    for backend in BACKENDS:
        assert_close(infopt.load(tmp_path, backend=backend).logits(IDS), logits_without(source, names), 5e-4)


def test_the_search_finds_nearly_the_best_of_all_choices():
    source = tiny_model("qwen2", initializer_range=0.1)
    names = [f"{layer}.{kind}" for layer in range(4) for kind in ("attn", "mlp")]
    full = logits_without(source, [], DATA[:6])
    losses = {
        pair: divergence(logits_without(source, pair, DATA[:6]), full) for pair in itertools.combinations(names, 2)
    }
    model = infopt.optimize(source, "skip-layers:ratio=0.25:repair=false", backend="ort", calibration=DATA)
    assert losses[tuple(record(model)["removed"])] < 1.05 * min(losses.values())
    assert record(model)["kl"] == pytest.approx(min(losses.values()), rel=0.25)


@pytest.mark.parametrize("family", LAST_MODULES)
def test_repair_puts_back_what_does_not_depend_on_the_text(family):
    source = tiny_model(family, attention_bias=True)
    if family == "qwen2":  # Its output projection has no bias, so the values are made constant.
        source.model.layers[2].self_attn.v_proj.weight.zero_()
        source.model.layers[2].self_attn.v_proj.bias.normal_()
    elif family == "gemma2":
        source.model.layers[2].self_attn.o_proj.weight.zero_()
    else:
        last_module(source, "2.attn").weight.zero_()
        last_module(source, "2.attn").bias.normal_(0, 2)
    broken, repaired = (
        infopt.optimize(source, f"skip-layers:layers=2.attn:repair={repair}", backend="ort", calibration=DATA)
        for repair in (False, True)
    )
    expected = source_logits(source, IDS)
    assert divergence(repaired.logits(IDS), expected) < 0.01 * divergence(broken.logits(IDS), expected)


@pytest.mark.usefixtures("no_calibration")
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("ratio=1.0", "less than 1"),
        ("ratio=0.97", "8 of the model's 8 sublayers"),
        ("ratio=0.01", "0 of the model's 8 sublayers"),
        ("layers=1+4", "cannot skip 4: the model's layers are 0 to 3"),
        ("layers=-1", "not a layer"),
        ("layers=1.ffn", "not a layer"),
        ("layers=0+1+2.attn+3", "must leave one attention"),
        ("layers=1:ratio=0.2", "not both"),
    ],
)
def test_what_cannot_be_met_is_refused(options, message, artifact):
    with pytest.raises(UsageError, match=message):
        infopt.optimize(artifact, f"prune-mlp,skip-layers:{options}")
