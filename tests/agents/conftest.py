import pytest

from tests.agents.policy import save_policy
from tests.trainers.policy import served


@pytest.fixture(scope="session")
def policy(tmp_path_factory):
    return save_policy(tmp_path_factory.mktemp("policy"))


@pytest.fixture(scope="session")
def client(policy):
    with served(policy) as client:
        yield client
