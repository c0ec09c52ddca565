import inspect
import os

import pytest
from hypothesis import HealthCheck, settings

from tests.engines.processes import log_tails
from tests.support.services import process, run

collect_ignore = ["agents", "trainers"]  # these need their own venvs: see `make test-agents` and `make test-trainers`

os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
# Tests run several models at once, and threads that spin while they wait starve the others.
os.environ.setdefault("OMP_NUM_THREADS", "1")

# Property tests draw a few examples from a fixed seed. `make fuzz` draws many, from a new one.
_UNTIMED = {"deadline": None, "database": None, "suppress_health_check": [HealthCheck.too_slow]}
settings.register_profile("steady", derandomize=True, max_examples=50, **_UNTIMED)
settings.register_profile("fuzz", derandomize=False, max_examples=1000, print_blob=True, **_UNTIMED)
settings.load_profile("steady")


def pytest_addoption(parser):
    kinds = ("pinned", "newest", "cluster")
    parser.addoption("--clickhouse", choices=kinds, help="run tests/telemetry on this server, not the embedded engine")


def pytest_pyfunc_call(pyfuncitem):
    """Runs an `async def` test on the loop that in-process services use."""
    if not inspect.iscoroutinefunction(pyfuncitem.obj):
        return None
    run(pyfuncitem.obj(**{name: pyfuncitem.funcargs[name] for name in inspect.signature(pyfuncitem.obj).parameters}))
    return True


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.failed:
        report.sections += [("Engine log", tail) for tail in log_tails()]
    return report


@pytest.fixture(scope="session")
def tiny_llama(tmp_path_factory):
    from tests.support.models import tiny_model

    return tiny_model(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="session")
def telemetry(tmp_path_factory):
    """The address of a telemetry service on embedded ClickHouse."""
    with process("telemetry", "--data-dir", tmp_path_factory.mktemp("telemetry")) as service:
        yield service.address


@pytest.fixture(scope="session")
def valkey_url(tmp_path_factory):
    """A Valkey or Redis server. Routers that share one of its databases must share their data folder too."""
    from tests.support.valkey import valkey

    with valkey(tmp_path_factory.mktemp("valkey")) as url:
        yield url


@pytest.fixture
def own_valkey_url(valkey_url):
    """An empty database on that server."""
    from tests.support.valkey import emptied

    return emptied(f"{valkey_url}/1")
