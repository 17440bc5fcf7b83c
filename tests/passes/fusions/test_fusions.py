from collections import Counter

import pytest
import torch

from infopt.capture import capture
from infopt.compile.pipeline.run import fuse
from infopt.ir import ops
from infopt.ir.analysis import ancestors
from tests.tiny import random_ids, tiny_model


@pytest.mark.parametrize(
    ("family", "groups", "sums"), [("llama", [3, 2] * 4, 8), ("phi", [4, 4, 4, 3], 4), ("gpt2", [3] * 4, 9)]
)
def test_fusions_change_the_structure_and_not_the_numbers(family, groups, sums):
    program, ids = capture(tiny_model(family)), torch.tensor(random_ids(9))
    fused = fuse(program)
    assert [len(node.kwargs["weights"]) for node in fused.nodes(ops.linears)] == groups
    assert len(list(fused.nodes(ops.add_norm))) == sums
    assert torch.equal(fused.run(ids)[1], program.run(ids)[1])


def test_all_after_the_last_attention_runs_on_wanted_rows(llama):
    fused = fuse(capture(llama))
    late = [node for node in fused.main.nodes if any(each.target is ops.rows for each in ancestors([node]))]
    counts = Counter(node.target for node in late)
    assert (counts[ops.rows], counts[ops.linear], counts[ops.linears], counts[ops.attention]) == (2, 3, 1, 0)
