import pytest

from tests.backends.cuda.cases import MIXED, save_case


@pytest.fixture(scope="session")
def mixed(tmp_path_factory):
    return save_case(MIXED, tmp_path_factory.mktemp("mixed"))
