"""Calls that overlap in one AsyncClient share a stream, and each still behaves as it would alone."""

import asyncio
import time
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager
from types import SimpleNamespace

import grpc
import httpx2
import pytest

from rolltap._wire import errors
from rolltap._wire.channels import CHANNEL_OPTIONS
from rolltap._wire.codec.shared_calls import SHARED_METHODS, WINDOW_BYTES, read_response
from rolltap.client import AsyncClient, DeadlineError, InvalidRequestError, RolltapError, UnavailableError
from rolltap.serving import server
from rolltap.serving.auth.access import Role
from rolltap.serving.auth.roles import RPC_ROLES
from rolltap.serving.monitoring.config import MonitoringConfig
from rolltap.serving.process.call_memory import call_account
from rolltap.serving.process.lifecycle import Lifecycle
from rolltap.v1.generation_pb2 import DESCRIPTOR, GenerateRequest, GenerateResponse
from rolltap.v1.shared_calls_pb2 import ShareCallsRequest, ShareCallsResponse
from rolltap.v1.shared_calls_pb2_grpc import SharedCallServiceStub
from tests.router.generation.test_delivery import assert_canned
from tests.support.canned import CannedWorker, router
from tests.support.services import eventually, in_process, process, run
from tests.support.templates import template_path


@pytest.fixture
def worker(tiny_llama):
    with in_process(CannedWorker(tiny_llama, max_running=4096).listening()) as worker:
        yield worker


@pytest.fixture
def start(worker):
    with ExitStack() as stack:
        yield lambda **settings: stack.enter_context(router(worker, monitoring=MonitoringConfig(0), **settings))


def sharing(address, use, **options):
    """Runs `use(client)` as if another call were under way, so that every call of `use` goes on a shared stream."""

    async def main():
        async with AsyncClient(address, **options) as client:
            client._transport._under_way += 1
            return await use(client)

    return run(main())


def ended_calls(address, method, code="OK"):
    series = f'rolltap_router_grpc_calls_total{{code="{code}",method="{method}"}} '
    lines = httpx2.get(f"http://{address.metrics}/metrics", trust_env=False).text.splitlines()
    return sum(float(line.removeprefix(series)) for line in lines if line.startswith(series))


async def until(condition):
    while not condition():
        await asyncio.sleep(0.01)


def test_overlapping_calls_each_get_their_own_arrays_and_errors(start):
    address = start()

    async def main():
        async with AsyncClient(address) as client:
            calls = [client.generate([[index]], n=2, max_tokens=40, top_logprobs=128) for index in range(300)]
            return await asyncio.gather(*calls, client.generate([[1]], top_p=7), return_exceptions=True)

    *replies, refusal = run(main())
    for index, rollouts in enumerate(replies):
        for sample in range(2):
            assert_canned(rollouts[sample], [index], sample, 40, 128)
    assert (type(refusal), refusal.reason, refusal.field) == (InvalidRequestError, "INVALID_FIELD", "sampling.top_p")
    assert (ended_calls(address, "Generate"), ended_calls(address, "Generate", "INVALID_ARGUMENT")) == (300, 1)
    eventually(lambda: ended_calls(address, "ShareCalls") + ended_calls(address, "ShareCalls", "CANCELLED") >= 3)


def test_chats_and_turns_share_it(start):
    async def use(client):
        session, messages = await client.create_session(max_tokens=3), [{"role": "user", "content": "Hi"}]
        return await client.chat(messages, max_tokens=3), await session.chat(messages)

    chat, turn = sharing(address := start(chat_template=template_path("qwen3")), use)
    assert chat.choices[0].rollout.token_ids.tolist() == turn.choices[0].rollout.token_ids.tolist()
    assert len(turn.choices[0].rollout.token_ids) == 3
    assert ended_calls(address, "Chat") == ended_calls(address, "TakeTurn") == 1


def test_a_cancel_and_a_deadline_stop_only_their_own_calls(start, worker):
    async def use(client):
        worker.held = True
        cancelled, kept = (asyncio.create_task(client.generate([[index]], max_tokens=3)) for index in (1, 2))
        await until(lambda: len(worker.running) == 2)
        with pytest.raises(DeadlineError):
            await client.generate([[3]], max_tokens=3, timeout=1)
        cancelled.cancel()
        await until(lambda: len(worker.running) == 1)
        worker.held = False
        return await kept

    assert_canned(sharing(start(), use)[0], [2], 0, 3, 0)
    assert all(each.HasField("timeout_seconds") == (each.prompt_token_ids.data[0] == 3) for each in worker.submissions)


@pytest.mark.slow
def test_a_stalled_reader_holds_up_no_other_call_and_is_refused_past_its_limit(start, worker):
    async def use(client):
        stalled = client.stream([[1]], n=8, max_tokens=2048, chosen_token_ids=range(256))
        await anext(stalled)
        await until(lambda: worker.cancelled)  # the router has given the stalled call up
        [large] = await client.generate([[2]], max_tokens=7000, top_logprobs=128)  # more than one window
        with pytest.raises(UnavailableError) as refusal:
            async for _ in stalled:
                pass
        return large, refusal.value

    def widen(submission, arrays):
        if not submission.outputs.HasField("chosen_token_ids"):
            return arrays
        return arrays | {"chosen_logprobs": arrays["logprobs"].repeat(256).reshape(-1, 256)}

    worker.tamper = widen
    fields = ["stream", "sampling.max_tokens", "outputs.top_logprobs", "outputs.chosen_token_ids"]
    worker.description.capabilities.fields.extend(fields)
    large, refusal = sharing(start(max_unread_mb=8), use)
    assert_canned(large, [2], 0, 7000, 128)
    assert refusal.reason == "SLOW_READER"


def test_closing_the_client_ends_its_calls(start, worker):
    async def use(client):
        worker.held = True
        call = asyncio.create_task(client.generate([[1]], max_tokens=3))
        await until(lambda: worker.running)
        await client.close()
        with pytest.raises(RolltapError, match="closed"):
            await call

    sharing(start(), use)
    eventually(lambda: not worker.running)


def test_calls_go_one_by_one_to_a_router_that_has_no_shared_stream(start, monkeypatch):
    monkeypatch.setattr(server, "SHARED_METHODS", ())
    replies = sharing(start(), lambda client: asyncio.gather(*(client.generate([[index]]) for index in range(20))))
    for index, [rollout] in enumerate(replies):
        assert_canned(rollout, [index], 0, 4, 0)


@pytest.mark.slow
def test_calls_move_to_another_replica_when_theirs_is_killed(start, worker, tmp_path):
    async def use(client):
        worker.held = True
        calls = asyncio.gather(*(client.generate([[index]], max_tokens=3) for index in range(20)))
        await until(lambda: len(worker.running) == 20)
        doomed.process.kill()
        await until(lambda: len(worker.submissions) == 30)
        worker.held = False
        return await calls

    with process("router", "--worker", worker.url, "--data-dir", tmp_path) as doomed:
        for index, [rollout] in enumerate(sharing(f"{doomed.address},{start()}", use)):
            assert_canned(rollout, [index], 0, 3, 0)


@asynccontextmanager
async def one_shared_call(generate, **start):
    """Serves `generate`, and yields a stream that has started one call of it. The server stops first."""
    service = DESCRIPTOR.services_by_name["GenerationService"]
    methods = SimpleNamespace(**{method.name.lower(): generate for method in service.methods})
    async with AsyncExitStack() as stack:
        listening = server.listen("127.0.0.1", 0, {service: methods}, lifecycle=Lifecycle(stop_seconds=5))
        async with listening as served:
            channel = await stack.enter_async_context(grpc.aio.insecure_channel(served.address, CHANNEL_OPTIONS))
            stream = SharedCallServiceStub(channel).ShareCalls()
            await stream.write(ShareCallsRequest(starts=[{"method": "GenerationService/Generate", **start}]))
            yield stream


@pytest.mark.parametrize("timeout", [None, 0.2])
def test_a_call_is_cancelled_once_and_a_stopping_server_waits_for_its_cleanup(timeout):
    steps = []

    async def generate(request, context):
        try:
            yield b""
            await asyncio.Event().wait()
        finally:
            await asyncio.sleep(0.4)
            steps.append("cleaned up")

    async def main():
        async with one_shared_call(generate, timeout_seconds=timeout) as stream:
            await stream.read()
            await stream.write(ShareCallsRequest(cancels=[0]))
            await stream.done_writing()
        steps.append("stopped")

    run(main())
    assert steps == ["cleaned up", "stopped"]


def test_cancelling_a_large_call_that_waits_for_credit_leaves_no_task():
    def writes():
        return [task for task in asyncio.all_tasks() if task.get_coro().__qualname__ == "ReplyWriter._write"]

    async def main():
        stalled, closed = asyncio.Event(), asyncio.Event()

        async def generate(request, context):
            call_account.get().charge(WINDOW_BYTES)
            try:
                yield bytes(WINDOW_BYTES)
                stalled.set()
                yield b""
            finally:
                closed.set()

        async with one_shared_call(generate) as stream:
            await stalled.wait()
            await until(writes)
            waiting = writes()
            stream.cancel()
            await closed.wait()
            return (await asyncio.wait(waiting, timeout=2))[1]

    assert not run(main())


def test_a_stream_with_no_calls_does_not_hold_up_a_stop(caplog):
    async def generate(request, context):
        yield b""

    async def main():
        async with one_shared_call(generate) as stream:  # it stays open, as if the client's event loop were blocked
            while not (await stream.read()).ends:
                pass

    run(main())
    assert "outlasted --stop-seconds" not in caplog.text


def test_a_stream_takes_no_calls_after_the_event_loop_was_blocked(start):
    async def use(client):
        stream = client._transport._shared_stream(address)
        time.sleep(0.3)
        return stream is client._transport._shared_stream(address)

    address = start()
    assert not sharing(address, use)


def test_the_stream_carries_only_methods_of_its_own_role():
    own = RPC_ROLES["/rolltap.v1.SharedCallService/ShareCalls"]
    assert {RPC_ROLES[f"/rolltap.v1.{method}"] for method in SHARED_METHODS} == {own} == {Role.CLIENT}


def test_a_generated_stub_can_use_it_and_gets_clear_refusals(start):
    request = GenerateRequest(prompts=[{"token_ids": {"ids": [5]}}]).SerializeToString()
    first = {"id": 0, "method": "GenerationService/Generate", "request": request}

    def share(*starts, **options):
        try:
            return list(stub.ShareCalls(iter([ShareCallsRequest(starts=starts)]), **options))
        except grpc.RpcError as failure:
            return errors.from_rpc(failure, "")

    with grpc.insecure_channel(start()) as channel:
        stub = SharedCallServiceStub(channel)
        whole = ShareCallsResponse.FromString(b"".join(each.SerializeToString() for each in share(first)))
        assert [(end.id, end.status) for end in whole.ends] == [(0, b"")]
        assert GenerateResponse.FromString(whole.replies[0].message).chunks[0].token_ids.shape == [4]
        assert [(at, bytes(data)) for at, data in read_response(whole.SerializeToString())[0]] == [
            (0, whole.replies[0].message)
        ]
        assert share(first, first).field == "starts"
        assert share(first | {"method": "FleetService/Pause"}).field == "starts.method"
        assert share(first | {"timeout_seconds": float("nan")}).field == "starts.timeout_seconds"
        assert share(first, metadata=[("traceparent", "00")]).code == grpc.StatusCode.UNIMPLEMENTED
