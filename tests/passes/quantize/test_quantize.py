import numpy as np
import pytest
import torch

import infopt
from infopt.artifact.programs import read_program
from infopt.errors import NumericalError, UsageError
from infopt.ir import FloatWeight, QuantizedWeight
from infopt.ir.weights.rounding import round_to_nearest
from tests.conftest import BACKENDS
from tests.tiny import DATA, random_ids, relative_error, source_logits, tiny_model


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize(("inputs", "group"), [(96, 64), (200, 32), (77, 128)])
def test_each_weight_goes_to_its_nearest_level(bits, inputs, group):
    weight = torch.randn(37, inputs, generator=torch.Generator().manual_seed(inputs))
    weight[3] = 0
    quantized = round_to_nearest(FloatWeight(weight), bits, group)
    steps = quantized.group_scales().repeat_interleave(group, 1)[:, :inputs].numpy()
    levels = steps[..., None] * np.arange(-(2 ** (bits - 1)), 2 ** (bits - 1))
    least = np.abs(levels - weight.numpy()[..., None]).min(-1)
    np.testing.assert_allclose((quantized.dense() - weight).abs(), least, atol=1e-6)
    assert relative_error(quantized.dense(), weight) < 2 ** (1 - bits)


@pytest.mark.parametrize(
    ("family", "overrides", "options"),
    [
        ("llama", {"tie_word_embeddings": True}, "bits=4"),
        ("llama", {"hidden_size": 200, "intermediate_size": 77, "vocab_size": 301}, "bits=4:group_size=64"),
        ("gpt2", {"hidden_size": 96}, "bits=8:group_size=128"),
        ("phi", {}, "bits=8:exclude=layers.1"),
        ("llama", {}, "bits=5:table_bits=6"),
    ],
)
def test_backends_compute_the_quantized_program(family, overrides, options, tmp_path):
    source, ids = tiny_model(family, initializer_range=0.05, **overrides), random_ids(40)
    infopt.optimize(source, f"quantize:method=rtn:{options}").save(tmp_path)
    expected = read_program(tmp_path).run(torch.tensor(ids))[1]
    assert relative_error(expected, source_logits(source, ids)) < (0.03 if "bits=8" in options else 0.4)
    for backend in BACKENDS:
        # What is left is the rounding of activations.
        assert relative_error(infopt.load(tmp_path, backend=backend).logits(ids), expected) < 0.03


def float_matrices(source, passes, folder, **options):
    infopt.optimize(source, passes, backend="ort", **options).save(folder)
    weights = read_program(folder).weights
    return {name for name, weight in weights.items() if len(weight.shape) == 2 and isinstance(weight, FloatWeight)}


def test_exclusions_take_whole_groups(llama, tmp_path):
    kept = float_matrices(llama, "quantize:exclude=head+layers.1.*.up_proj", tmp_path)
    assert kept == {"lm_head.weight", "model.layers.1.mlp.gate_proj.weight", "model.layers.1.mlp.up_proj.weight"}


@pytest.mark.parametrize("method", ["rtn", "gptq"])
def test_a_group_of_narrow_matrices_stays_float(method, tmp_path):
    """Keys and values are narrow too, but share their input with the queries."""
    source = tiny_model(num_hidden_layers=1, intermediate_size=8, num_key_value_heads=1, head_dim=8)
    kept = float_matrices(source, f"quantize:bits=4:method={method}", tmp_path, calibration=DATA[:2])
    assert kept == {f"model.layers.0.mlp.{name}_proj.weight" for name in ("gate", "up", "down")}


def test_a_tied_table_is_quantized_and_stored_once(tmp_path):
    assert not float_matrices(tiny_model(tie_word_embeddings=True), "quantize", tmp_path)
    tables = [weight for weight in read_program(tmp_path).weights.values() if weight.shape == (300, 64)]
    assert len(tables) == 1 and isinstance(tables[0], QuantizedWeight)


def test_excluding_everything_is_an_error(llama):
    with pytest.raises(UsageError, match="nothing to do"):
        infopt.optimize(llama, "quantize:exclude=*")


def test_a_weight_too_large_for_its_scale_is_named():
    source = tiny_model()
    source.lm_head.weight[5, 5] = 1e9
    with pytest.raises(NumericalError, match=r"lm_head\.weight"):
        infopt.optimize(source, "quantize")
