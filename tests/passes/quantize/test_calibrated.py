import numpy as np
import pytest
import torch
from infopt.passes.quantize.gptq import Gptq
from infopt.passes.quantize.moments import Hessian, second_moments

import infopt
from infopt.artifact.programs import read_program
from infopt.ir import FloatWeight, ops, sublayers
from infopt.ir.weights.rounding import round_to_nearest
from tests.conftest import BACKENDS
from tests.tiny import DATA, random_ids, relative_error, source_logits, tiny_model


def correlated_problem():
    torch.manual_seed(0)
    x = torch.randn(500, 80) @ torch.randn(80, 80)
    return x.T @ x / 500, torch.randn(200, 80)


def published_gptq(hessian, matrix, steps, order):
    """Updates an explicit inverse after each column, as optimal brain quantization does."""
    inverse = np.linalg.inv((hessian + 0.1 * hessian.diagonal().mean() * torch.eye(80)).double().numpy())
    result, steps = matrix.double().numpy(), steps.repeat_interleave(32, 1).numpy()
    for column in order:
        rounded = np.clip(np.rint(result[:, column] / steps[:, column]), -8, 7) * steps[:, column]
        result -= np.outer(result[:, column] - rounded, inverse[column] / inverse[column, column])
        inverse -= np.outer(inverse[:, column], inverse[column]) / inverse[column, column]
    return torch.tensor(result).float()


def test_gptq_is_the_published_algorithm_at_better_scales():
    hessian, matrix = correlated_problem()
    energy, found = hessian.diagonal(), Gptq(Hessian([hessian], damping=0.1), 32).quantize(matrix, bits=4)
    order = sorted(range(80), key=lambda i: (-energy[i // 32 * 32 :][:32].mean(), -energy[i]))
    same_rows = (found.dense() - published_gptq(hessian, matrix, found.group_scales(), order)).abs().amax(1) < 1e-4
    assert same_rows.sum() >= 199  # float32 may break a tie the other way.
    plain = published_gptq(hessian, matrix, round_to_nearest(FloatWeight(matrix), 4, 32).group_scales(), order)
    ours, theirs = (torch.trace((each - matrix) @ hessian @ (each - matrix).T) for each in (found.dense(), plain))
    assert ours < 0.85 * theirs


def test_a_wide_input_is_rounded_block_by_block():
    torch.manual_seed(0)
    x, matrix = torch.randn(300, 40) @ torch.randn(40, 3100), torch.randn(16, 3100)
    hessian = second_moments(list(x.split(100)))
    assert hessian.sizes == [1792, 1308] and hessian.damping > second_moments([x.repeat(4, 1)]).damping
    ours, plain = Gptq(hessian, 32).quantize(matrix, bits=4), round_to_nearest(FloatWeight(matrix), 4, 32)
    for block in (slice(0, 1792), slice(1792, None)):
        errors = [(x[:, block] @ (each.dense() - matrix)[:, block].T).norm() for each in (ours, plain)]
        assert errors[0] < errors[1] / 2


@pytest.mark.parametrize(
    ("family", "overrides", "gains_left"),
    [
        ("llama", {"tie_word_embeddings": True}, 4),  # The head's, the lookup's, and each grouped attention's.
        ("llama", {"num_key_value_heads": 4, "attention_bias": True, "mlp_bias": True}, 1),
        ("gpt2", {"hidden_size": 200, "n_inner": 77}, 4),
        ("opt", {"do_layer_norm_before": False, "word_embed_proj_dim": 48, "init_std": 0.05}, 9),
    ],
)
def test_transforms_cancel_and_backends_compute_them(family, overrides, gains_left, tmp_path):
    source, ids = tiny_model(family, initializer_range=0.05, num_hidden_layers=2, **overrides), random_ids(40)
    infopt.optimize(source, "quantize:bits=8:method=gptq", calibration=DATA).save(tmp_path)
    program = read_program(tmp_path)
    assert any(program.nodes(ops.hadamard)) and len(sublayers(program.main)) == 4
    assert len(list(program.nodes(ops.gain))) == gains_left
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
@pytest.mark.parametrize(("family", "spread"), [("llama", "initializer_range"), ("opt", "init_std")])
def test_degenerate_data_gives_a_warning_and_a_usable_model(family, spread, data, caplog):
    source, ids = tiny_model(family, num_hidden_layers=2, **{spread: 0.05}), random_ids(40)
    model = infopt.optimize(source, "quantize:bits=6", backend="ort", calibration=data)
    assert "calibration data has only" in caplog.text
    assert relative_error(model.logits(ids), source_logits(source, ids)) < 0.1


def test_default_calibration_follows_the_seed_and_the_weights_not_the_cache(tmp_path, monkeypatch):
    def weights(source, seed, cache):
        monkeypatch.setenv("INFOPT_CACHE", str(tmp_path / cache))
        infopt.optimize(source, "quantize:bits=4", backend="ort", seed=seed).save(tmp_path / "out", force=True)
        return (tmp_path / "out/weights.safetensors").read_bytes()

    first, second = (tiny_model(seed=seed, num_hidden_layers=1, max_position_embeddings=32) for seed in (0, 1))
    assert weights(first, 0, "shared") == weights(first, 0, "shared") != weights(first, 1, "shared")
    assert weights(second, 0, "shared") == weights(second, 0, "fresh")


def test_an_interrupted_compile_resumes(tmp_path, monkeypatch):
    def weights(cache, data=DATA):
        monkeypatch.setenv("INFOPT_CACHE", str(tmp_path / cache))
        made.clear()
        infopt.optimize(source, "quantize:bits=4", backend="ort", calibration=data).save(tmp_path / "out", force=True)
        return (tmp_path / "out/weights.safetensors").read_bytes()

    def counted(self, *arguments):
        if len(made) == limit:
            raise KeyboardInterrupt
        made.append(begin(self, *arguments))

    source, made, limit, begin = tiny_model(num_hidden_layers=2, tie_word_embeddings=True), [], 5, Gptq.__init__
    monkeypatch.setattr(Gptq, "__init__", counted)
    with pytest.raises(KeyboardInterrupt):
        weights("shared")
    limit = None
    resumed = weights("shared")
    assert len(made) == 9 - 5
    assert resumed == weights("fresh") != weights("shared", DATA[1:])
