import numpy as np
import pytest
import torch

import infopt
from infopt.artifact.programs import read_program
from infopt.errors import UsageError
from infopt.ir import FloatWeight, ops
from infopt.ir.analysis import routers
from infopt.ir.mixtures import mixtures
from infopt.ir.program import attributes
from tests.conftest import BACKENDS
from tests.tiny import DATA, MIXTURES, random_ids, source_logits, tiny_model, tiny_of

IDS = random_ids(120, seed=99)


def compiled(source, passes, folder, data=DATA[:8]):
    infopt.optimize(source, passes, backend="ort", calibration=data).save(folder)
    return read_program(folder)


def error(found, expected):
    """Of the median token, since rounding sends a few to other experts."""
    return np.median(np.abs(np.asarray(found) - np.asarray(expected)).mean(1)) / np.asarray(expected).std()


def stack_bits(program):
    return [(attributes(x)["experts"], program.resolve(x)["weight"].bits) for x in program.nodes(ops.expert_linear)]


@pytest.mark.parametrize("kind", MIXTURES)
def test_calibration_keeps_the_function_and_exact_routers(kind, tmp_path):
    """Its few tokens leave some experts with none. A lost gain or a wrong basis would be far off."""
    program = compiled(source := tiny_of(kind), "quantize:bits=8:method=gptq", tmp_path, [IDS[:2]])
    assert error(program.run(torch.tensor(IDS))[1], source_logits(source, IDS)) < 0.03
    assert stack_bits(program) == [(8, 8)] * 4
    exact = [program.resolve(node)["weight"] for node in sorted(routers(program.main))]
    originals = [x for name, x in source.named_parameters() if name.endswith(("router.weight", "mlp.gate.weight"))]
    assert len(exact) == 2 and all(map(torch.equal, (each.tensor for each in exact), originals))
    others = (program.resolve(node)["weight"] for node in {*program.nodes(ops.linear)} - routers(program.main))
    assert not any(isinstance(weight, FloatWeight) for weight in others)


def test_calibration_beats_rounding_and_busy_bits_beat_that(tmp_path):
    source, errors = tiny_of("softmax"), []
    for number, options in enumerate(["method=rtn", "method=gptq", "busy_bits=8"]):
        program = compiled(
            source, f"quantize:bits=4:exclude=self_attn+embedding+head:{options}", tmp_path / str(number)
        )
        errors.append(error(expected := program.run(torch.tensor(IDS))[1], source_logits(source, IDS)))
    assert errors[0] > 1.05 * errors[1] > 1.15 * errors[2]
    assert stack_bits(program) == [(2, 8), (6, 4)] * 4
    for backend in BACKENDS:
        assert error(infopt.load(tmp_path / "2", backend=backend).logits(IDS), expected) < 0.02


def test_a_mean_width_is_spent_on_experts_too(tmp_path):
    program = compiled(tiny_of("softmax"), "quantize:bits=5.5", tmp_path)
    assert len(mixtures(program.main)) == 2 and all(3 <= bits <= 8 for _, bits in stack_bits(program))


def test_experts_that_do_not_fill_tiles_stay_float(tmp_path):
    program = compiled(tiny_of("softmax", intermediate_size=21), "quantize", tmp_path, None)
    assert all(isinstance(program.resolve(node)["weight"], FloatWeight) for node in program.nodes(ops.expert_linear))


@pytest.mark.parametrize(("options", "cause"), [("bits=4:busy_bits=8", "there are none"), ("busy_bits=6", "more than")])
def test_busy_bits_that_cannot_apply_are_refused(options, cause, no_calibration):
    with pytest.raises(UsageError, match=cause):
        infopt.optimize(tiny_model(num_hidden_layers=1), f"quantize:{options}")
