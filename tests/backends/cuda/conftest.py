from functools import cache

import pytest

from tests.backends.cuda.cases import MIXED, save_case


@pytest.fixture(scope="session")
def case(tmp_path_factory):
    """Gives a case's artifact, by name."""
    return cache(lambda name: save_case(name, tmp_path_factory.mktemp("case")))


@pytest.fixture(scope="session")
def mixed(case):
    return case(MIXED)
