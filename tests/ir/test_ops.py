"""The ops' definitions against PyTorch's own functions, and what one declaration of a new op gives."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional

import infopt
from infopt.artifact.programs import read_program
from infopt.capture import capture
from infopt.errors import UnsupportedModelError
from infopt.ir import FloatWeight, ops
from infopt.ir.ops import composites
from infopt.ir.ops.spec import SPECS, composite
from tests.compile.export.sessions import exported, run
from tests.conftest import BACKENDS
from tests.tiny import assert_close, random_ids, source_logits, tiny_model

X = torch.cat([torch.linspace(-8, 8, 64), torch.tensor([-200.0, 200.0])])[None]


@pytest.mark.parametrize("op", [op for op, spec in SPECS.items() if spec.aten], ids=lambda op: op.__name__)
def test_an_op_computes_the_pytorch_op_that_it_is_captured_from(op):
    bounds = {"low": -1.0, "high": 2.0} if op is ops.clamp else {}
    expected = getattr(torch.ops.aten, SPECS[op].aten)(X, *bounds.values())
    torch.testing.assert_close(op(X, **bounds), expected, equal_nan=True)


def test_maximum_and_minimum():
    assert torch.equal(composites.maximum(X, X.flip(1)), torch.maximum(X, X.flip(1)))
    assert torch.equal(composites.minimum(X, X.flip(1)), torch.minimum(X, X.flip(1)))


@settings(derandomize=True, deadline=None, max_examples=20)
@given(st.integers(1, 20), st.integers(1, 3), st.integers(0, 6), st.booleans())
def test_attention_with_chunks_slopes_and_sinks(tokens, group, chunk, has_sinks):
    torch.manual_seed(tokens)
    query, key, value = torch.randn(2 * group, tokens, 4), *torch.randn(2, 2, tokens, 4)
    at, slopes, sinks = torch.arange(tokens), torch.rand(2 * group), torch.randn(2 * group)
    seen = (at <= at[:, None]) & (at // (chunk or tokens) == at[:, None] // (chunk or tokens))
    bias = (slopes[:, None, None] * (at - at[:, None])).masked_fill(~seen, -torch.inf)
    # A sink is one more key, of zeros like its value, whose score is all bias.
    sunk = (sinks if has_sinks else sinks - torch.inf)[:, None, None].expand(-1, tokens, 1)
    padded = (functional.pad(x, (0, 0, 0, 1)).repeat_interleave(group, 0) for x in (key, value))
    expected = functional.scaled_dot_product_attention(query, *padded, torch.cat([bias, sunk], -1), scale=0.3)
    found = ops.attention(
        *(x.transpose(0, 1).flatten(1) for x in (query, key, value)),
        at,
        layer=0,
        heads=2 * group,
        kv_heads=2,
        scale=0.3,
        window=None,
        softcap=None,
        cache="float32",
        chunk=chunk,
        slopes=slopes.tolist(),
        sinks=FloatWeight(sinks) if has_sinks else None,
    )
    torch.testing.assert_close(found, expected.transpose(0, 1).flatten(1))


@pytest.fixture
def declared():
    """The example of docs/adding-an-op.md."""

    @composite(aten="elu", is_by_column=True)
    def elu(x, *, alpha=1.0):
        return ops.select(x, x, ops.scale(composites.expm1(ops.clamp(x, high=0.0)), factor=alpha))

    yield elu
    del SPECS[elu]


def with_activation(module):
    source = tiny_model(num_hidden_layers=1)
    source.model.layers[0].mlp.act_fn = module
    return source


def test_an_undeclared_op_is_named_with_its_module():
    with pytest.raises(UnsupportedModelError, match=r"aten\.elu.* in model\.layers\.0\.mlp\.act_fn"):
        capture(with_activation(torch.nn.ELU(0.7)))


def test_one_declaration_is_captured_saved_run_and_exported(declared, tmp_path):
    source, ids = with_activation(torch.nn.ELU(0.7)), random_ids(9)
    infopt.optimize(source, "none", backend="ort").save(folder := tmp_path / "artifact")
    assert [node.kwargs for node in read_program(folder).nodes(declared)] == [{"alpha": 0.7}]
    for backend in BACKENDS:
        assert_close(infopt.load(folder, backend=backend).logits(ids), source_logits(source, ids))
    assert_close(run(exported(folder, "standard"), [ids], [9])["logits"][0], source_logits(source, ids))
