import pytest
import torch
from infopt.passes.quantize.drift import Drift
from infopt.passes.quantize.moments import second_moments
from infopt.passes.quantize.transform import Transform

from infopt.calibration.stream import Stream
from infopt.capture import capture
from infopt.ir import FloatWeight, sublayers
from infopt.ir.program import attributes, operands
from tests.tiny import random_ids, relative_error, tiny_model

TEXT = [random_ids(128, seed) for seed in range(64)]


def correction(program, drift, linear, text):
    stream = Stream(program, text)
    aims, inputs = drift.aim(linear, stream), stream.values(operands(linear)[0])
    return drift.correction(
        linear, inputs, aims, Transform(torch.ones(inputs[0].shape[1]), True), second_moments(inputs)
    )


def damaged(family, text, **settings):
    """A program whose attention writes a tenth too little, and the linear that follows it."""
    program = capture(tiny_model(family, num_hidden_layers=1, **settings))
    drift, (attention, mlp) = Drift(program, text), sublayers(program.main)
    name = attributes(attention.linears[-1])["weight"]
    exact = program.copy()
    program.weights[name] = FloatWeight(0.9 * program.weights[name].dense())
    return exact, program, drift, mlp.linears[-1]


@torch.no_grad()
@pytest.mark.parametrize(("family", "settings"), [("gpt2", {}), ("granite", {"residual_multiplier": 0.2})])
def test_a_writer_makes_up_for_an_earlier_error_on_other_text(family, settings):
    exact, program, drift, linear = damaged(family, TEXT, **settings)
    ids, name = torch.tensor(random_ids(128, 999)), attributes(linear)["weight"]
    before = relative_error(program.run(ids)[0], exact.run(ids)[0])
    program.weights[name] = FloatWeight(program.weights[name].dense() + correction(program, drift, linear, TEXT))
    assert relative_error(program.run(ids)[0], exact.run(ids)[0]) < 0.95 * before


@torch.no_grad()
def test_text_too_short_to_check_on_changes_nothing():
    _, program, drift, linear = damaged("llama", TEXT[:1])
    assert not correction(program, drift, linear, TEXT[:1]).any()
