import pytest

from tests.page.conftest import browser  # noqa: F401
from tests.web.runs import write_runs
from tests.web.visitor import visiting


@pytest.fixture(scope="package")
def made(telemetry):
    return write_runs(telemetry)


@pytest.fixture(scope="package")
def ui(telemetry):
    with visiting(telemetry) as visitor:
        yield visitor
