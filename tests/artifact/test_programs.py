import pytest
import torch

from infopt.artifact.programs import read_program, write_program
from infopt.capture import capture
from infopt.ir import FloatWeight, WeightName, ops
from infopt.ir.ops.spec import SPECS, composite


@pytest.fixture
def two_gains():
    @composite()
    def two_gains(x, *, weights):
        return ops.gain(ops.gain(x, weight=weights[0]), weight=weights[1])

    yield two_gains
    del SPECS[two_gains]


def test_tuples_of_weight_names_and_of_pieces_keep_their_types(llama, two_gains, tmp_path):
    program, pieces = capture(llama), (ops.Piece(0, 63, 64, step=-1),)
    names = tuple(program.store("gain", FloatWeight(torch.full((64,), number))) for number in (2.0, 3.0))
    lookup, norm = next(program.nodes(ops.embedding)), next(program.nodes(ops.norm))
    with program.main.inserting_before(norm):
        gained = program.main.call_function(two_gains, (lookup,), {"weights": names})
        norm.args = (program.main.call_function(ops.rearrange, (gained,), {"runs": 1, "pieces": pieces}),)
    write_program(program, tmp_path)
    read = read_program(tmp_path)
    gained, reversed_ = read.nodes(two_gains, ops.rearrange)
    assert [type(name) for name in gained.kwargs["weights"]] == [WeightName] * 2
    assert reversed_.kwargs["pieces"][0].step == -1 and read.digest() == program.digest()
