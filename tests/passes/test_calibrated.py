import numpy as np
import pytest
import torch
from infopt.passes.quantize.gptq import _DAMPING, Gptq

import infopt
from infopt.artifact.programs import read_program
from infopt.ir import ops, sublayers
from tests.conftest import BACKENDS
from tests.tiny import random_ids, relative_error, source_logits, tiny_model

DATA = [random_ids(120, seed) for seed in range(1, 21)]


def test_gptq_is_the_published_algorithm():
    """The oracle updates an explicit inverse after each column, as optimal brain quantization does."""
    torch.manual_seed(0)
    x, matrix = torch.randn(500, 40) @ torch.randn(40, 40), torch.randn(24, 40)
    hessian = x.T @ x / 500
    found = Gptq(hessian).quantize(matrix, bits=4, group_size=32)
    steps = found.group_scales().repeat_interleave(32, 1).numpy()
    inverse = np.linalg.inv((hessian + _DAMPING * hessian.diagonal().mean() * torch.eye(40)).double().numpy())
    expected = matrix.double().numpy()
    for column in np.argsort(-hessian.diagonal().numpy()):
        rounded = np.clip(np.rint(expected[:, column] / steps[:, column]), -8, 7) * steps[:, column]
        expected -= np.outer(expected[:, column] - rounded, inverse[column] / inverse[column, column])
        inverse -= np.outer(inverse[:, column], inverse[column]) / inverse[column, column]
    np.testing.assert_allclose(found.dense(), expected, atol=1e-4)


@pytest.mark.parametrize(
    ("family", "overrides"),
    [
        ("llama", {"tie_word_embeddings": True}),
        ("gpt2", {"hidden_size": 200, "n_inner": 77}),
        ("opt", {"do_layer_norm_before": False, "word_embed_proj_dim": 48, "init_std": 0.05}),
    ],
)
def test_transforms_cancel_and_backends_compute_them(family, overrides, tmp_path):
    source, ids = tiny_model(family, initializer_range=0.05, num_hidden_layers=2, **overrides), random_ids(40)
    infopt.optimize(source, "quantize:bits=8:method=gptq", calibration=DATA).save(tmp_path)
    program = read_program(tmp_path)
    assert any(program.nodes(ops.hadamard)) and len(sublayers(program.main)) == 4
    expected = program.run(torch.tensor(ids))[1]
    assert relative_error(expected, source_logits(source, ids)) < 0.03
    for backend in BACKENDS:
        assert relative_error(infopt.load(tmp_path, backend=backend).logits(ids), expected) < 0.03


def test_calibration_beats_rounding_where_a_channel_is_1000_times_the_rest():
    source, ids = tiny_model(initializer_range=0.05), random_ids(100)
    for layer in source.model.layers:
        layer.post_attention_layernorm.weight[3] *= 1000
        layer.mlp.gate_proj.weight[:, 3] /= 1000
        layer.mlp.up_proj.weight[:, 3] /= 1000
    errors = [
        relative_error(
            infopt.optimize(source, passes, backend="ort", calibration=DATA).logits(ids), source_logits(source, ids)
        )
        for passes in ("quantize:bits=6", "quantize:bits=6:method=rtn")
    ]
    assert errors[0] < errors[1] / 3


@pytest.mark.parametrize("data", [[[5]], [[7] * 200] * 20], ids=["one token", "one token repeated"])
def test_degenerate_data_gives_a_warning_and_a_usable_model(data, caplog):
    source, ids = tiny_model(initializer_range=0.05), random_ids(40)
    model = infopt.optimize(source, "quantize:bits=6", backend="ort", calibration=data)
    assert "calibration data has only" in caplog.text
    assert relative_error(model.logits(ids), source_logits(source, ids)) < 0.3


def test_default_calibration_follows_the_seed_and_the_weights_not_the_cache(tmp_path, monkeypatch):
    def weights(source, seed, cache):
        monkeypatch.setenv("INFOPT_CACHE", str(tmp_path / cache))
        infopt.optimize(source, "quantize:bits=4", backend="ort", seed=seed).save(tmp_path / "out", force=True)
        return (tmp_path / "out/weights.safetensors").read_bytes()

    first, second = (tiny_model(seed=seed, num_hidden_layers=1, max_position_embeddings=32) for seed in (0, 1))
    assert weights(first, 0, "shared") == weights(first, 0, "shared") != weights(first, 1, "shared")
    assert weights(second, 0, "shared") == weights(second, 0, "fresh")
    assert len(list((tmp_path / "shared/results").iterdir())) == 3
