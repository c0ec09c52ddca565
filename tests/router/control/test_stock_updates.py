"""Stock servers load in place, so the router takes them back to the previous folder. The servers are stand-ins."""

import pytest

from rolltap._wire.errors import invalid
from rolltap._wire.stamps import Version
from rolltap.client import RolltapError
from rolltap.router.store import open_store
from rolltap.serving.model.checkpoints import fingerprint
from rolltap.v1.fleet_store_pb2 import StoredFleet
from tests.support import vllm
from tests.support.models import tiny_model
from tests.support.services import eventually, in_process, run
from tests.support.sglang import FakeSglang


@pytest.fixture(scope="module")
def steps(tmp_path_factory):
    return [tiny_model(tmp_path_factory.mktemp("step"), seed=seed) for seed in (1, 2)]


@pytest.fixture(params=["sglang", "vllm"])
def server(request, stack, tiny_llama):
    serving = FakeSglang(tiny_llama).listening() if request.param == "sglang" else vllm.StandIn(tiny_llama).serve()
    return stack.enter_context(in_process(serving))


def loaded(server):
    return server.model_path if isinstance(server, FakeSglang) else server.weights


def fleet(client):
    return [(each.state, each.weight_version) for each in client.workers()]


def test_any_replica_goes_back_to_the_previous_folder(server, connect, steps, tmp_path):
    first, second = (connect(server, data_dir=tmp_path) for _ in range(2))
    first.update_weights(steps[0], version="1")
    server.broken.add(steps[1])
    with pytest.raises(RolltapError, match="1 of 1 workers failed"):
        second.update_weights(steps[1], version="2")
    eventually(lambda: fleet(first) == fleet(second) == [("serving", "1")])
    assert loaded(server) == steps[0]


def test_a_server_that_could_not_go_back_serves_again_once_it_can(server, connect, steps):
    client = connect(server)
    client.update_weights(steps[0], version="1")
    server.broken.update(steps)
    with pytest.raises(RolltapError, match="1 of 1 workers failed"):
        client.update_weights(steps[1], version="2")
    eventually(lambda: fleet(client) == [("stale", "failed-update")])
    server.broken.clear()
    eventually(lambda: fleet(client) == [("serving", "1")])
    assert loaded(server) == steps[0]


def test_no_stock_server_loads_what_rolltaps_worker_refused(server, canned, connect, steps, tiny_llama):
    own = canned()
    own.failure, client = invalid("part.source.folder", "the model has no tensor 'extra'"), connect(server, own)
    with pytest.raises(RolltapError, match="no tensor 'extra'"):
        client.update_weights(steps[0], version="1")
    assert (loaded(server), [state for state, _ in fleet(client)]) == (tiny_llama, ["serving"] * 2)


def test_a_load_whose_router_died_is_finished_and_the_server_resumed(stack, connect, steps, tiny_llama, tmp_path):
    server = stack.enter_context(in_process(vllm.StandIn(tiny_llama).serve()))
    version = Version("1", "0123456789abcdef", 1)

    async def leave_halfway():
        """Leaves the store and the server as they are in mid-load, once the dead router's lease has expired."""
        pending = {"source": {"version": version.stamp, "folder": steps[0]}}
        state = StoredFleet(pending={**pending, "folder_fingerprints": [fingerprint(steps[0])]}, unresumed=[server.url])
        async with open_store(tmp_path, None, 60) as store:
            await store.value("fleet").swap(b"", state.SerializeToString())
        server.version, server.weights, server.pause_mode = "failed-update", "half loaded", "keep"

    run(leave_halfway())
    client = connect(server, data_dir=tmp_path)
    [span] = client.generate([[5, 6]], max_tokens=1)[0].weight_versions
    assert (span.update_id, loaded(server)) == (version.update_id, steps[0])
