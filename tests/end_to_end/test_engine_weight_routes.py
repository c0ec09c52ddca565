"""vLLM's and SGLang's routes for weight updates, called on the router as trainers call them on an engine."""

import base64
import pickle
from concurrent.futures import ThreadPoolExecutor

import httpx2
import pytest
import torch

from rolltap.audit import weight_check
from rolltap.worker.backends.shared.broadcast import group as worker_group
from tests.end_to_end.updating import NORM, assert_serves, worker
from tests.support import reference
from tests.support.services import eventually
from tests.support.trainer_groups import GlooForNccl, loopback_store, packed, sglang_group

pytestmark = pytest.mark.slow


class Routes:
    def __init__(self, http):
        self.http = http

    def post(self, path, status=200, /, meanwhile=None, **body):
        """Returns the reply's JSON. `meanwhile` is the trainer's side of the collective calls that the route makes."""
        with ThreadPoolExecutor(1) as thread:
            reply = thread.submit(self.http.post, path, json=body)
            self.made = meanwhile and meanwhile()
            assert reply.result().status_code == status, reply.result().text
            return reply.result().json()


@pytest.fixture
def routes(fleet):
    with httpx2.Client(base_url=f"http://{fleet.address.http}", trust_env=False, timeout=120) as http:
        yield Routes(http)


@pytest.fixture
def parameters(new_llama):
    return {name: value.detach() for name, value in reference.load(new_llama).named_parameters()}


def described(tensors, dtypes_field):
    dtypes = [str(value.dtype).removeprefix("torch.") for value in tensors.values()]
    return {"names": list(tensors), dtypes_field: dtypes, "shapes": [list(value.shape) for value in tensors.values()]}


def check_of(folder):
    check = weight_check(reference.load(folder))
    return {name: torch.as_tensor(getattr(check, name)).tolist() for name in ("token_ids", "logprobs")}


@pytest.fixture
def sglang(routes, monkeypatch):
    """Joins a group, and gives a function that broadcasts tensors over it."""
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")

    def join(name):
        store = loopback_store()
        init = {"master_address": "127.0.0.1", "master_port": str(store.port), "rank_offset": 1, "backend": "gloo"}
        refusal = routes.post("/init_weights_update_group", 400, **init, world_size=9)
        assert not refusal["success"] and "must be 3, not 9" in refusal["message"]
        init |= {"world_size": 3, "group_name": name}
        assert routes.post("/init_weights_update_group", meanwhile=lambda: sglang_group(store, name, 3), **init)[
            "success"
        ]
        group = routes.made

        def send(tensors, status=200, **fields):
            values = list(tensors.values())
            if fields.get("load_format"):
                values = [torch.cat([value.flatten().view(torch.uint8) for value in values])]
            body = {**described(tensors, "dtypes"), "group_name": name, **fields}

            def broadcast():
                for value in values:
                    group.broadcast(value, 0).wait()

            return routes.post("/update_weights_from_distributed", status, meanwhile=broadcast, **body)

        return send

    return join


def test_sglangs_broadcast_from_two_pipeline_stages(fleet, routes, sglang, parameters, tiny_llama, new_llama):
    first, second = sglang("pp-0"), sglang("pp-1")
    items = list(parameters.items())
    routes.post("/begin_weight_update")
    routes.post("/begin_weight_update", 409)
    first(dict(items[:5]), weight_version="7")
    second(dict(items[5:]), weight_version="7", load_format="flattened_bucket")
    assert {each.weight_version for each in fleet.workers()} == {"0"}
    assert routes.post("/end_weight_update", check=check_of(new_llama))["success"]
    assert_serves(fleet, new_llama, "7", 1)

    routes.post("/begin_weight_update")
    assert f"'{NORM}' has the shape" in first({NORM: torch.ones(3), **dict(items[:5])}, 400)["message"]
    assert f"'{NORM}' has the shape" in routes.post("/end_weight_update", 400)["message"]
    routes.post("/begin_weight_update")
    first(dict(items[:5]))
    assert "is missing" in routes.post("/end_weight_update", 400)["message"]
    routes.post("/begin_weight_update")
    first(parameters)
    routes.post("/end_weight_update", 409, check=check_of(tiny_llama))
    assert_serves(fleet, new_llama, "7", 1)

    routes.post("/destroy_weights_update_group", group_name="pp-1")
    refusal = routes.post("/update_weights_from_distributed", 404, names=[], dtypes=[], shapes=[], group_name="pp-1")
    assert "no group 'pp-1'" in refusal["message"]


def test_an_update_between_a_pause_and_its_end(fleet, routes, sglang, parameters, new_llama):
    """slime and AReaL call no begin or end."""
    send, items = sglang("group"), list(parameters.items())
    refusal = routes.post("/update_weights_from_distributed", 404, names=[], dtypes=[], shapes=[], group_name="group")
    assert "/pause_generation" in refusal["message"]
    routes.post("/pause_generation")
    send(dict(items[:5]), weight_version="half")
    assert "is missing" in str(routes.post("/continue_generation", 400))
    assert [(each.state, each.weight_version) for each in fleet.workers()] == [("paused", "0")] * 2
    send(dict(items[:5]), weight_version="whole")
    send(dict(items[5:]), weight_version="whole")
    routes.post("/continue_generation")
    assert_serves(fleet, new_llama, "whole", 1)


def test_an_update_that_was_left_unfinished_ends_at_the_next_group(fleet, routes, sglang, parameters, tiny_llama):
    send = sglang("group")
    routes.post("/begin_weight_update")
    send(parameters)
    routes.post("/begin_weight_update", 409)
    sglang("other")  # as a restarted trainer does
    routes.post("/end_weight_update", 404)
    assert_serves(fleet, tiny_llama, "0", 0)


def test_a_worker_outside_the_group_catches_up(fleet, stack, routes, sglang, parameters, tiny_llama, new_llama):
    send = sglang("group")
    fleet.add_worker(stack.enter_context(worker(tiny_llama)))
    routes.post("/begin_weight_update")
    send(parameters)
    routes.post("/update_weight_version", new_version="named")
    routes.post("/end_weight_update")
    assert_serves(fleet, new_llama, "named", 1)


def test_a_trainer_that_leaves_in_a_broadcast_can_begin_again(fleet, routes, sglang, parameters, tiny_llama, new_llama):
    sglang("weight_update_group")
    routes.post("/begin_weight_update")
    with pytest.raises(httpx2.ReadTimeout):
        routes.http.post(
            "/update_weights_from_distributed",
            json=described(parameters, "dtypes"),
            timeout=httpx2.Timeout(60, read=0.3),
        )
    assert_serves(fleet, tiny_llama, "0", 0)
    send = sglang("weight_update_group")
    routes.post("/begin_weight_update")
    send(parameters)
    routes.post("/end_weight_update")
    assert_serves(fleet, new_llama, "1", 1)


@pytest.mark.parametrize("chunk_bytes", [0, 5008])
def test_vllms_broadcast(fleet, routes, parameters, tiny_llama, new_llama, monkeypatch, chunk_bytes):
    def send(tensors, status=200, described=described):
        def broadcast():
            for buffer in packed(tensors.values(), chunk_bytes) if chunk_bytes else tensors.values():
                trainer.broadcast(buffer, 0)

        info = described(tensors, "dtype_names")
        return routes.post("/update_weights", status, meanwhile=broadcast, update_info=info)

    assert routes.http.get("/get_world_size").json() == {"world_size": 2}
    store, trainer = loopback_store(), GlooForNccl(torch.device("cpu"))
    unique_id, info = trainer.unique_id(store), {"rank_offset": 1, "world_size": 3}
    if chunk_bytes:
        store.set("broadcast_from/0/0", pickle.dumps(unique_id))
        info |= {"master_address": "127.0.0.1", "master_port": store.port}
        info |= {"packed": True, "packed_buffer_size_bytes": chunk_bytes + 7}
    else:
        info |= {"nccl_unique_id_b64": base64.b64encode(unique_id).decode()}
    assert "NCCL needs a GPU" in str(routes.post("/init_weight_transfer_engine", 400, init_info=info))

    monkeypatch.setattr(worker_group, "NcclGroup", GlooForNccl)
    monkeypatch.setattr(worker_group, "nccl_device", lambda _: torch.device("cpu"))
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    routes.post("/init_weight_transfer_engine", meanwhile=lambda: trainer.join(unique_id, 0, 3), init_info=info)
    routes.post("/start_weight_update")
    assert "NaN" in str(send({NORM: parameters[NORM] * torch.nan} | dict(list(parameters.items())[:9]), 400))
    routes.post("/start_weight_update", is_checkpoint_format=True)
    send(parameters)
    routes.post("/finish_weight_update")
    assert_serves(fleet, new_llama, "1", 1)

    routes.post("/start_weight_update")
    send(dict(reference.load(tiny_llama).named_parameters()), described=lambda *_: {})  # as last time
    routes.post("/finish_weight_update", weight_version="step-2")
    assert_serves(fleet, tiny_llama, "step-2", 2)
    assert routes.http.get("/weight_info").json() == {"weight_version": "step-2"}
    routes.post("/shutdown_weight_transfer_engine")
    routes.post("/start_weight_update", 404)
    trainer.close()


def test_each_route_that_loads_a_folder(fleet, routes, tiny_llama, new_llama):
    routes.post("/update_weights_from_disk", model_path=new_llama, weight_version="a", abort_all_requests=True)
    assert_serves(fleet, new_llama, "a", 1)
    routes.post("/update_weights", weight_dir=tiny_llama)
    assert_serves(fleet, tiny_llama, "2", 2)
    reply = routes.post("/collective_rpc", method="reload_weights", kwargs={"weights_path": new_llama})
    assert reply == {"results": [None, None]}
    routes.post("/update_weight_version", new_version="3")
    assert_serves(fleet, new_llama, "3", 3)
    routes.post("/update_weight_version", new_version="renamed")
    routes.post("/update_weights_from_disk", 409, model_path=tiny_llama, check=check_of(new_llama))
    assert_serves(fleet, new_llama, "renamed", 4)
    routes.post("/update_weights_from_disk", model_path=tiny_llama, keep_pause=True)
    eventually(lambda: [(each.state, each.weight_version) for each in fleet.workers()] == [("paused", "5")] * 2)


def test_what_could_run_code_is_refused(routes):
    for path, body, problem in [
        ("/collective_rpc", {"method": "apply_model", "args": ["x"]}, "runs no method"),
        ("/collective_rpc", {"method": "reload_weights"}, "runs no method"),
        ("/update_weights_from_tensor", {"serialized_named_tensors": ["gASVAAAA"]}, "pickles"),
        ("/update_weights", {"update_info": {"ipc_handles_pickled": "gASVAAAA"}}, "ipc_handles_pickled"),
        ("/update_weights_from_disk", {"model_path": "x", "load_format": "pt"}, "load_format"),
    ]:
        assert problem in str(routes.post(path, 400, **body))
