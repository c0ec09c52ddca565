"""Updates across replicas, when callers, routers and the store fail. The workers are canned."""

import queue
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from rolltap._wire import errors
from rolltap._wire.stamps import Version, read_stamp
from rolltap.client import Client, ConflictError, RolltapError, WeightCheck
from rolltap.v1 import fleet_pb2, fleet_pb2_grpc
from rolltap.v1.worker_pb2 import UPDATE_STEP_CHECK, UPDATE_STEP_COMMIT
from tests.support.canned import router
from tests.support.services import eventually
from tests.support.valkey import emptied, valkey

WEIGHTS = {"w": np.ones(4, np.float32)}
REFUSAL = errors.invalid("part.tensor", "'w' has values that are NaN")


@pytest.fixture
def replica(connect, tmp_path):
    return lambda *workers, **settings: connect(*workers, data_dir=tmp_path, **settings)


def fleet(client):
    return [(each.state, each.weight_version, each.update_order) for each in client.workers()]


def test_no_replica_stops_serving_for_an_update_that_is_under_way_or_refused(canned, replica):
    workers = canned(), canned()
    first, second = replica(*workers), replica(*workers)
    first.update_weights(WEIGHTS, version="good")
    for worker in workers:
        worker.stuck_at, worker.failure = 0, REFUSAL
    with ThreadPoolExecutor(1) as pool:
        update = pool.submit(second.update_weights, WEIGHTS, version="bad")
        eventually(lambda: all(worker.reached == 0 for worker in workers))
        with pytest.raises(ConflictError, match="the update to 'bad' has not ended"):
            first.update_weights(WEIGHTS, version="other")
        for client in (first, second):
            eventually(lambda client=client: fleet(client) == [("serving", "good", 1)] * 2)
        for worker in workers:
            worker.stuck_at = None
    assert update.exception().field == "part.tensor"
    assert fleet(first) == fleet(second) == [("serving", "good", 1)] * 2


def test_no_worker_commits_until_all_have_passed_the_check(canned, connect):
    quick, slow = canned(), canned()
    slow.stuck_at, client = UPDATE_STEP_CHECK, connect(quick, slow)
    with ThreadPoolExecutor(1) as pool:
        update = pool.submit(client.update_weights, WEIGHTS, version="1", check=WeightCheck([1, 2], [-1.0]))
        eventually(lambda: quick.reached == slow.reached == UPDATE_STEP_CHECK)
        assert fleet(client) == [("serving", "", 0)] * 2
        slow.stuck_at = None
    assert (update.result().update_order, quick.reached) == (1, UPDATE_STEP_COMMIT)


def test_a_caller_that_freezes_in_mid_upload_is_dropped(canned, connect):
    client, parts = connect(canned(), update_idle_seconds=0.5), queue.SimpleQueue()
    parts.put(fleet_pb2.UpdateWeightsRequest(part={"source": {"version": "frozen"}}))
    with grpc.insecure_channel(client.address) as channel, pytest.raises(grpc.RpcError, match="--update-idle-seconds"):
        fleet_pb2_grpc.FleetServiceStub(channel).UpdateWeights(iter(parts.get, None))
    parts.put(None)
    assert fleet(client) == [("serving", "", 0)]


def test_a_caller_that_leaves_during_the_commit_does_not_split_the_fleet(canned, connect):
    quick, slow = canned(), canned()
    slow.stuck_at, client = UPDATE_STEP_COMMIT, connect(quick, slow)
    with grpc.insecure_channel(client.address) as channel:
        request = fleet_pb2.UpdateWeightsRequest(part={"source": {"version": "1", "folder": "/weights"}})
        call = fleet_pb2_grpc.FleetServiceStub(channel).UpdateWeights.future(iter([request]))
        eventually(lambda: quick.description.weight_version)
        call.cancel()
    slow.stuck_at = None
    eventually(lambda: fleet(client) == [("serving", "1", 1)] * 2)


def test_a_plain_stub_sees_a_failure_when_every_worker_failed(canned, connect):
    worker = canned()
    worker.failure, client = REFUSAL, connect(worker)
    request = fleet_pb2.UpdateWeightsRequest(part={"source": {"version": "1", "folder": "/weights"}})
    with grpc.insecure_channel(client.address) as channel:
        stub = fleet_pb2_grpc.FleetServiceStub(channel)
        with pytest.raises(grpc.RpcError, match="'w' has values") as caught:
            stub.UpdateWeights(iter([request]))
        assert caught.value.code() == grpc.StatusCode.INVALID_ARGUMENT
        client.remove_worker(worker.url)
        client.add_worker("grpc://127.0.0.1:1")
        with pytest.raises(grpc.RpcError, match="1 of 1 workers failed"):
            stub.FlushCache(fleet_pb2.FlushCacheRequest())


@pytest.mark.parametrize("router_restarts", [False, True])
def test_an_emptied_valkey_puts_no_older_weights_back(canned, tmp_path, router_restarts):
    current, old = canned(), canned()
    with valkey(tmp_path / "valkey") as url:
        with router(old, current, store=url) as address, Client(address) as client:
            client.update_weights(WEIGHTS, version="same")
            old.failure = REFUSAL
            with pytest.warns(RuntimeWarning, match="1 of 2"):
                client.update_weights(WEIGHTS, version="same")
            expected = [("serving", "same", 2), ("stale", "same", 1)]
            eventually(lambda: sorted(fleet(client)) == expected)
            if not router_restarts:
                current.description.weight_version = "restarted"  # so only the router remembers the weights
                current.failure = REFUSAL
                emptied(url)
                with router(old, store=url) as address, Client(address) as other:
                    eventually(lambda: fleet(other) == [("stale", "same", 1)])
                return
        with router(old, current, store=emptied(url)) as address, Client(address) as client:
            client.generate([[1]] * 4)
            assert (len(current.submissions), old.submissions) == (4, [])
            old.failure = None
            assert client.update_weights(WEIGHTS, version="same").update_order == 3


def test_a_worker_from_another_fleet_does_not_bring_its_weights(canned, connect):
    client, stranger = connect(canned()), canned()
    own = client.update_weights(WEIGHTS, version="ours").update_id
    stranger.description.weight_version = Version("theirs", f"{int(own, 16) ^ (15 << 60):016x}", 50).stamp
    client.add_worker(stranger.url)
    eventually(lambda: fleet(client) == [("serving", "ours", 1)] * 2)
    assert read_stamp(stranger.description.weight_version).update_id == own


def test_health_tells_when_nothing_serves(canned, connect):
    def health():
        try:
            code = urllib.request.urlopen(f"http://{client.address.http}/health").status
        except urllib.error.HTTPError as failure:
            code = failure.code
        checks = (stub.Check(health_pb2.HealthCheckRequest(service=name)) for name in names)
        return code, *(check.status == check.SERVING for check in checks)

    worker, names = canned(), ("rolltap.v1.GenerationService", "")
    client = connect(worker, http_port=0)
    with grpc.insecure_channel(client.address) as channel:
        stub = health_pb2_grpc.HealthStub(channel)
        client.update_weights(WEIGHTS, version="1")
        assert health() == (200, True, True)
        worker.failure, worker.description.weight_version = REFUSAL, "0"
        eventually(lambda: health() == (503, False, True))
        with pytest.raises(RolltapError, match=r"cannot get the fleet's '1' \(update 1\)"):
            client.generate([[1]])
        worker.failure = None
        client.update_weights(WEIGHTS, version="2")
        eventually(lambda: health() == (200, True, True))
