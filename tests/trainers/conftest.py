import pytest

from tests.trainers.policy import save_policy, served


@pytest.fixture(scope="session")
def policy(tmp_path_factory):
    return save_policy(tmp_path_factory.mktemp("policy"))


@pytest.fixture
def client(policy):
    with served(policy) as client:
        yield client
