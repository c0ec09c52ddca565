import pytest

from tests.page.conftest import browser  # noqa: F401
from tests.support.services import process
from tests.web.runs import write_runs
from tests.web.visitor import visiting


@pytest.fixture(scope="package")
def telemetry(tmp_path_factory):
    """A store of its own, since other tests' requests would fill the pages of rollouts that have no run."""
    with process("telemetry", "--data-dir", tmp_path_factory.mktemp("telemetry")) as service:
        yield service.address


@pytest.fixture(scope="package")
def made(telemetry):
    return write_runs(telemetry)


@pytest.fixture(scope="package")
def ui(telemetry):
    with visiting(telemetry) as visitor:
        yield visitor
