import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from infopt.capture import capture
from infopt.errors import InvalidProgramError
from infopt.ir import FloatWeight, QuantizedWeight, WeightName, linear_groups, ops, sublayers, verify
from infopt.ir.program import operands
from infopt.ir.weights import packing
from tests.tiny import assert_close, random_ids, tiny_model


@pytest.fixture(scope="module")
def program(llama):
    return capture(llama)


@settings(derandomize=True, deadline=None, max_examples=40)
@given(st.integers(1, 50), st.integers(1, 150), st.sampled_from(list(packing.PLANES)), st.sampled_from([32, 64]))
def test_packed_weights_read_back_as_level_times_scale(outputs, inputs, bits, group):
    torch.manual_seed(outputs * inputs)
    levels = torch.randint(-(2 ** (bits - 1)), 2 ** (bits - 1), (outputs, inputs), dtype=torch.int8)
    scales = torch.randn(outputs, -(-inputs // group)).half()
    weight = QuantizedWeight.from_levels(levels, scales, bits, group)
    expected = levels * scales.float().repeat_interleave(group, 1)[:, :inputs]
    rows = torch.randint(outputs, (7,))
    assert (weight.bits, weight.group_size) == (bits, group)
    assert torch.equal(weight.dense(), expected) and torch.equal(weight.rows(rows), expected[rows])


@pytest.mark.parametrize(
    ("family", "overrides"),
    [("llama", {}), ("gemma2", {}), ("olmo2", {}), ("phi", {}), ("gpt_neox", {}), ("opt", {"word_embed_proj_dim": 48})],
)
def test_removing_a_sublayer_is_zeroing_its_output_in_the_source(family, overrides):
    source = tiny_model(family, **overrides)
    found = sublayers(capture(source).main)
    assert [each.name for each in found] == [f"{layer}.{kind}" for layer in range(4) for kind in ("attn", "mlp")]
    for index in (0, 5):
        program, ids = capture(source), torch.tensor(random_ids(9))
        sublayer = sublayers(program.main)[index]
        (other,) = set(operands(sublayer.join)) - {sublayer.nodes[-1]}
        sublayer.join.replace_all_uses_with(other)
        projection = source.get_submodule(sublayer.linears[-1].kwargs["weight"].removesuffix(".weight"))
        hook = projection.register_forward_hook(lambda module, inputs, output: output * 0)
        assert_close(program.run(ids)[1], source(ids[None]).logits[0])
        hook.remove()


def test_linears_are_grouped_by_what_they_read(program):
    assert [len(group) for group in linear_groups(program.main)] == [3, 1, 2, 1] * 4 + [1]


def test_sequences_laid_end_to_end_do_not_see_each_other(program):
    first, second = torch.tensor(random_ids(5, 1)), torch.tensor(random_ids(7, 2))
    both = program.run(torch.cat([first, second]), torch.cat([torch.arange(5), torch.arange(7)]))[1]
    assert_close(both[5:], program.run(second)[1])


def test_the_digest_follows_weights_and_attributes(program):
    changed_weight, changed_graph = program.copy(), program.copy()
    changed_weight.weights["model.norm.weight"] = FloatWeight(torch.ones(64))
    next(changed_graph.nodes(ops.norm)).update_kwarg("eps", 0.5)
    assert program.copy().digest() == program.digest()
    assert len({program.digest(), changed_weight.digest(), changed_graph.digest()}) == 3


@pytest.mark.parametrize(
    ("op", "attribute", "value", "message"),
    [
        (ops.linear, "weight", WeightName("nowhere"), "does not exist"),
        (ops.linear, "weight", "model.norm.weight", "WeightName of a matrix"),
        (ops.linear, "weight", WeightName("model.layers.0.mlp.down_proj.weight"), "takes 96 columns but is given 64"),
        (ops.linear, "colour", "red", "colour"),
        (ops.attention, "kv_heads", 3, "cannot share"),
        (ops.attention, "layer", 1, "cache twice"),
        (ops.norm, "size", 48, "whole runs of 48"),
        (ops.activation, "kind", "swish", "no activation"),
    ],
)
def test_the_verifier_names_the_fault(program, op, attribute, value, message):
    broken = program.copy()
    next(broken.nodes(op)).update_kwarg(attribute, value)
    with pytest.raises(InvalidProgramError, match=message):
        verify(broken)


@pytest.mark.parametrize("change", [{"cache": "int8"}, {"heads": 2, "kv_heads": 1}])
def test_graphs_that_share_a_cache_must_agree_on_it(program, change):
    broken = program.copy()
    broken.graphs["draft"] = program.copy().main
    verify(broken)
    node = broken.graphs["draft"].find_nodes(op="call_function", target=ops.attention)[0]
    node.kwargs = {**node.kwargs, **change}
    with pytest.raises(InvalidProgramError, match="graph 'draft' declares the cache of layer 0 otherwise"):
        verify(broken)


def test_the_op_set_is_closed(program):
    broken = program.copy()
    next(broken.nodes(ops.add)).target = torch.sub
    with pytest.raises(InvalidProgramError, match="not an op of the IR"):
        verify(broken)
