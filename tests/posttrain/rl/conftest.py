import pytest

from tests.support.policies import save_terse_model


@pytest.fixture(scope="session")
def terse(tmp_path_factory):
    return save_terse_model(tmp_path_factory.mktemp("terse"))
