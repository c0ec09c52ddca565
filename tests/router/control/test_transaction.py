"""A broadcast whose workers change between the choice of its ranks and its start."""

from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from rolltap._wire.errors import RolltapError
from rolltap.router.control.transaction import Transaction
from rolltap.v1.fleet_pb2 import WeightsGroup, WeightsSource
from rolltap.v1.fleet_store_pb2 import StoredUpdate


@pytest.mark.parametrize("others", [0, 1])
def test_a_broadcast_is_refused_if_one_of_its_ranks_has_left_the_fleet(others):
    gone, stays, outsider = (Mock(url=f"grpc://127.0.0.1:{port}") for port in (1, 2, 3))
    members = SimpleNamespace(workers={worker.url: worker for worker in (stays, outsider)})

    with pytest.raises(RolltapError, match=f"{gone.url} has left the fleet") as refusal:
        Transaction(members, WeightsSource(group=WeightsGroup(name="g")), StoredUpdate(), [gone, *[stays] * others])

    assert refusal.value.reason == "WORKER_FAILED"
    stays.engine.open_update.assert_not_called()
