"""Every primitive on every backend and in every export, against the ops' definitions."""

import pytest
import torch

import infopt
from infopt.artifact.programs import read_program
from tests.backends.cuda.rehearsal import CUDA_ENGINES, load
from tests.backends.primitives import ROPE_SWITCH, SIZES, EveryPrimitive
from tests.compile.export.sessions import FORMATS, exported, run
from tests.conftest import BACKENDS
from tests.tiny import random_ids, relative_error, tiny_model

IDS = random_ids(ROPE_SWITCH + 1)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("primitives") / "artifact"
    infopt.optimize(tiny_model(**SIZES), [EveryPrimitive()], backend="ort").save(folder)
    return folder


@pytest.fixture(scope="module")
def expected(folder):
    """The logits of the longest short sequence, and of the shortest long one."""
    short, long = (read_program(folder).run(torch.tensor(ids))[1] for ids in (IDS[:-1], IDS))
    assert relative_error(short, long[:-1]) > 0.02
    return short, long


@pytest.mark.parametrize("engine", [*BACKENDS, *CUDA_ENGINES])
def test_backends(folder, expected, engine):
    model, tolerance = load(folder, engine), 1e-5 if engine in BACKENDS else 5e-3  # CUDA builds round to float16.
    for logits in expected:
        assert relative_error(model.logits(IDS[: len(logits)]), logits) < tolerance


@pytest.mark.parametrize("form", FORMATS)
def test_exports(folder, expected, form):
    path = exported(folder, form)
    for logits, steps in zip(expected, ([ROPE_SWITCH - 9, 1, 8], [len(IDS)]), strict=True):
        assert relative_error(run(path, [IDS[: len(logits)]], steps)["logits"][0], logits) < 1e-5
