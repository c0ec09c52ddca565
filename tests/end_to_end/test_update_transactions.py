"""Updates on real workers, compared with plain forward passes: refusals, checks, ids and catching up."""

import shutil
import threading
from contextlib import ExitStack

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from rolltap.audit import weight_check
from rolltap.client import AsyncClient, Client, ConflictError, InvalidRequestError, WeightCheck, pad_samples
from tests.end_to_end.updating import NORM, assert_serves, worker
from tests.support import reference
from tests.support.canned import router
from tests.support.models import tiny_model
from tests.support.services import eventually, run
from tests.support.templates import template_path
from tests.support.valkey import free_port

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def new(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("new"), seed=1)


@pytest.fixture
def state(new):
    return reference.load(new).state_dict()


@pytest.fixture
def connect(stack):
    """Starts a router that has no telemetry service, and gives each worker a call in turn."""

    def connect(*workers, **settings):
        address = stack.enter_context(router(*workers, policy="round_robin", **settings))
        client = stack.enter_context(Client(address, retry_seconds=0))
        client.address = address
        return client

    return connect


@pytest.fixture
def start(stack, connect):
    """Starts workers of these models, and a router."""

    def start(*models, **settings):
        return connect(*(stack.enter_context(worker(model)) for model in models), **settings)

    return start


def test_refused_and_broken_updates_leave_the_old_weights_serving(start, tiny_llama, state, tmp_path):
    def dies_midway():
        yield from list(state.items())[:5]
        raise ZeroDivisionError

    client = start(tiny_llama, tiny_llama)
    filler = {f"extra.{index}": np.zeros(1 << 20, np.float32) for index in range(4)}  # still being sent at the refusal
    for weights, problem in [
        ({NORM: state[NORM] * torch.nan, **filler}, f"2 of 2 .*'{NORM}' has values that are NaN"),
        ({**state, NORM: state[NORM].int()}, f"'{NORM}' is torch.int32"),
        ({NORM: torch.ones(3), **filler}, f"'{NORM}' has the shape"),
        ([(name, value) for name, value in state.items() if name != NORM], f"'{NORM}' is missing"),
        (tmp_path / "typo", "no folder"),
        (state.values(), r"item 0 must be \(name, tensor\)"),
        (iter(()), "it is empty"),
    ]:
        with pytest.raises(InvalidRequestError, match=problem):
            client.update_weights(weights, version="bad")
    with pytest.raises(ZeroDivisionError):
        client.update_weights(dies_midway(), version="bad")

    async def from_asyncio():
        async with AsyncClient(client.address) as other:
            await other.update_weights({NORM: torch.ones(3), **filler}, version="bad")

    with pytest.raises(InvalidRequestError, match=f"'{NORM}' has the shape"):
        run(from_asyncio())
    assert assert_serves(client, tiny_llama, "0", 0) == ""


def test_an_iterable_is_read_on_the_calling_thread_while_the_old_weights_serve(start, tiny_llama, new, state):
    client, threads = start(tiny_llama, tiny_llama, chat_template=template_path("qwen3")), set()
    session = client.create_session(extend_after_length=True)
    messages = [{"role": "user", "content": "hi"}]
    messages += [session.chat(messages, max_tokens=2).message, {"role": "user", "content": "more"}]

    def tensors():
        for name, value in state.items():
            threads.add(threading.current_thread())
            if name == NORM:
                assert_serves(client, tiny_llama, "0", 0)
            yield name, value

    results = client.update_weights(tensors(), version="0")
    assert threads == {threading.current_thread()}
    assert assert_serves(client, new, "0", 1) == results.update_id

    session.chat(messages, max_tokens=2)
    batch = pad_samples(session.samples(), length=200)
    assert batch.update_orders[batch.loss_mask == 1].tolist() == [0, 0, 1, 1]
    assert set(batch.update_orders[batch.loss_mask == 0]) == {-1}
    assert [span.update_id for spans in batch.weight_versions for span in spans] == ["", results.update_id]


def test_a_check_admits_only_the_trainers_weights(start, tiny_llama, new, state):
    client, check = start(tiny_llama, tiny_llama), weight_check(reference.load(new))
    ids = check.token_ids.tolist()
    reference.assert_close(check.logprobs, reference.solo(new, ids[:1], ids[1:]).logprobs()[range(127), ids[1:]])
    with pytest.raises(ConflictError, match=r"2 of 2 .* failed the check") as caught:
        client.update_weights({**state, NORM: state[NORM] * 1.01}, version="1", check=check)
    assert caught.value.reason == "WEIGHT_CHECK_FAILED"
    for bad, field in [
        (WeightCheck(ids, check.logprobs[1:]), "logprobs"),
        (WeightCheck([*ids[1:], 1 << 20], check.logprobs), "token_ids"),
        (WeightCheck([ids], check.logprobs), "token_ids"),
        (WeightCheck(ids, check.logprobs, float("nan")), "tolerance"),
    ]:
        with pytest.raises(InvalidRequestError, match=f"check.{field}"):
            client.update_weights(new, version="1", check=bad)
    assert_serves(client, tiny_llama, "0", 0)

    client.pause("keep")
    client.update_weights(new, version="1", check=WeightCheck(torch.tensor(ids), torch.tensor(check.logprobs)))
    client.resume()
    assert_serves(client, new, "1", 1)


@pytest.mark.parametrize("source", ["folder", "peer", "peer, since the folder was overwritten"])
def test_a_restarted_worker_catches_up(stack, connect, tiny_llama, new, state, tmp_path, source):
    port, folder = free_port(), shutil.copytree(new, tmp_path / "checkpoint")
    peers = [] if source == "folder" else [stack.enter_context(worker(tiny_llama))]
    with worker(tiny_llama, port) as url:
        client = connect(url, *peers)
        check = weight_check(reference.load(new)) if source == "peer" else None
        results = client.update_weights(state if source == "peer" else folder, version="0", check=check)
    if "overwritten" in source:
        save_file(load_file(f"{tiny_llama}/model.safetensors"), folder / "model.safetensors")
    eventually(lambda: "down" in [each.state for each in client.workers()])
    with worker(tiny_llama, port):
        assert assert_serves(client, new, "0", 1) == results.update_id


def test_a_worker_from_a_later_checkpoint_joins_under_the_served_name(stack, connect, tiny_llama, new, state, tmp_path):
    other_config = tiny_model(tmp_path, rms_norm_eps=0.1)
    with ExitStack() as first:
        client = connect(url := first.enter_context(worker(tiny_llama, served_name="policy")))
        for model, expected in [(new, "different checkpoints"), (shutil.copytree(tiny_llama, tmp_path / "copy"), "")]:
            with worker(str(model), served_name="policy") as other:
                status = client.add_worker(other)
                assert (status.state, expected in status.detail) == ("down" if expected else "serving", True)
                client.remove_worker(other)
        results = client.update_weights(state, version="step-1")
        for model, name, detail in [(new, None, "--served-name"), (other_config, "policy", "rms_norm_eps is 0.1")]:
            with worker(model, served_name=name) as other:
                assert detail in client.add_worker(other).detail
                client.remove_worker(other)
    client.remove_worker(url)

    with worker(tiny_llama, served_name="policy") as url:  # the fleet's weights died with its only worker
        client.add_worker(url)
        eventually(lambda: "no folder or peer has them" in client.workers()[0].detail)
        client.add_worker(stack.enter_context(worker(new, served_name="policy", weight_version="step-1")))
        assert assert_serves(client, new, "step-1", 1) == results.update_id
        assert {each.model for each in client.workers()} == {"policy"}
