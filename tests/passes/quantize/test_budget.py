import itertools

import numpy as np
import pytest
import torch
from infopt.passes.quantize.budget import allocate

import infopt
from infopt.artifact.programs import read_program
from infopt.calibration.gradients import gradient_batches, sensitivities
from infopt.errors import UsageError
from infopt.ir import ops
from infopt.ir.program import attributes
from infopt.ir.weights.packing import PLANES
from tests.conftest import BACKENDS
from tests.tiny import DATA, random_ids, relative_error, source_logits, tiny_model


@pytest.mark.parametrize("seed", range(20))
def test_no_allocation_of_as_few_bits_is_much_better(seed):
    rng = np.random.default_rng(seed)
    sensitivities, sizes, mean = rng.lognormal(0, 2, 5), rng.integers(3, 6, 5), rng.uniform(3, 8)
    found, every = np.array(allocate(sensitivities, sizes, mean)), np.array(list(itertools.product(PLANES, repeat=5)))
    assert mean * sizes.sum() - 2 * sizes.max() < found @ sizes <= mean * sizes.sum()
    assert 4.0**-found @ sensitivities < 1.25 * (4.0 ** -every[every @ sizes <= found @ sizes] @ sensitivities).min()


def test_sensitivity_predicts_the_divergence_that_noise_causes(artifact):
    source, ids, noise = tiny_model(), torch.tensor(DATA), 0.02
    spread = noise * (torch.arange(120) > 0)[:, None]
    program = read_program(artifact)
    found = sensitivities(program, gradient_batches(DATA), list(program.nodes(ops.linear)), seed=0)
    by_name = {attributes(node)["weight"]: figures for node, figures in found.items()}
    clean = source(ids).logits.log_softmax(-1)
    for name in ("model.layers.0.self_attn.v_proj", "model.layers.3.mlp.down_proj"):
        with source.get_submodule(name).register_forward_hook(lambda _, x, y: y + spread * torch.randn_like(y)):
            divergence = (clean.exp() * (clean - source(ids).logits.log_softmax(-1))).sum(-1).mean()
        assert float(by_name[f"{name}.weight"].sum()) * noise**2 / 2 == pytest.approx(float(divergence), rel=0.2)


def test_a_budget_goes_where_it_matters(tmp_path):
    source, ids = tiny_model(initializer_range=0.05), random_ids(100)
    for layer in source.model.layers[1:]:
        layer.mlp.down_proj.weight *= 0.02
    with torch.inference_mode(), torch.autocast("cpu"):
        infopt.optimize(source, "quantize:bits=4.9:table_bits=8", calibration=DATA).save(tmp_path)
    program = read_program(tmp_path)
    linears = {name: weight for name, weight in program.weights.items() if name[-12:] == "_proj.weight"}
    mean = np.average([w.bits for w in linears.values()], weights=[np.prod(w.shape) for w in linears.values()])
    assert 4.8 < mean <= 4.9
    assert linears["model.layers.0.mlp.up_proj.weight"].bits > linears["model.layers.2.mlp.up_proj.weight"].bits == 3
    uniform = infopt.optimize(source, "quantize:bits=5:table_bits=8", backend="ort", calibration=DATA)
    limit = 0.7 * relative_error(uniform.logits(ids), source_logits(source, ids))
    for backend in BACKENDS:
        assert relative_error(infopt.load(tmp_path, backend=backend).logits(ids), source_logits(source, ids)) < limit


@pytest.mark.parametrize(("options", "message"), [("bits=4.5:method=rtn", "needs method=gptq"), ("bits=2", "bits=")])
def test_a_budget_that_cannot_be_met_is_refused(options, message):
    with pytest.raises(UsageError, match=message):
        infopt.optimize("no/model", f"quantize:{options}")
