"""A router gets kill -9 in the middle of an update, and another replica carries on."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest

from rolltap.client import Client, UnavailableError
from rolltap.v1.worker_pb2 import UPDATE_STEP_COMMIT
from tests.support.services import eventually, process

pytestmark = pytest.mark.slow


@contextmanager
def killed_update(data_dir, *urls):
    """Starts an update through a router of its own, and kills that router at the end of the block."""
    workers = [part for url in urls for part in ("--worker", url)]
    with (
        process("router", *workers, "--data-dir", data_dir) as router,
        Client(router.address, retry_seconds=0) as client,
        ThreadPoolExecutor(1) as pool,
    ):
        update = pool.submit(client.update_weights, {"w": np.ones(4, np.float32)}, version="new")
        yield
        router.process.kill()
        assert isinstance(update.exception(), UnavailableError)


@pytest.mark.parametrize(("step", "version"), [(0, ""), (UPDATE_STEP_COMMIT, "new")], ids=["staging", "committing"])
def test_the_fleet_ends_up_whole_on_one_version(canned, connect, tmp_path, step, version):
    quick, slow = canned(), canned()
    slow.stuck_at = step
    with killed_update(tmp_path, quick.url, slow.url):
        eventually(lambda: quick.reached == slow.reached == step and quick.description.weight_version[:3] == version)
        slow.failure = UnavailableError("dropped", reason="WORKER_LOST")  # so that it commits nothing late
    client = connect(quick, slow, data_dir=tmp_path)
    client.generate([[1]] * 4)
    assert bool(slow.submissions) == (not version)
    slow.stuck_at = slow.failure = None
    eventually(lambda: [(each.state, each.weight_version) for each in client.workers()] == [("serving", version)] * 2)
