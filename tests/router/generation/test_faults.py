"""A fault in the router's own handling of a rollout fails the call or stops the router, and leaves nobody waiting."""

import asyncio

import pytest

from rolltap.client import AsyncClient, RolltapError
from rolltap.router import app
from rolltap.router.config import RouterConfig
from rolltap.router.engines.grpc import GrpcEngine
from rolltap.router.generation.dispatch import Dispatch
from rolltap.router.generation.rescoring import Rescorer
from rolltap.router.generation.rollout import RoutedRollout
from tests.router.generation.test_capture import LATER
from tests.support.services import in_process, run
from tests.support.sglang import FakeSglang


def die(*_):
    raise ZeroDivisionError


def generate(client):
    return client.generate([[4, 5]], max_tokens=2, timeout=30)


@pytest.mark.parametrize("kind", ["grpc", "http"])
def test_a_fault_at_a_last_chunk_fails_that_call_alone(stack, canned, connect, monkeypatch, tiny_llama, kind):
    client = connect(
        canned() if kind == "grpc" else stack.enter_context(in_process(FakeSglang(tiny_llama).listening()))
    )
    with monkeypatch.context() as patch, pytest.raises(RolltapError, match="ZeroDivisionError"):
        patch.setattr(RoutedRollout, "_deliver", die)
        generate(client)
    assert len(generate(client)[0].token_ids) == 2


def test_a_fault_in_moving_a_failed_rollout_fails_its_call(canned, connect, monkeypatch):
    worker = canned()
    worker.tamper = lambda submission, arrays: {"token_ids": arrays["token_ids"]}
    monkeypatch.setattr(Dispatch, "move", die)
    with pytest.raises(RolltapError, match="ZeroDivisionError"):
        generate(connect(worker))


def test_a_dead_reader_of_a_workers_stream_fails_its_rollouts(canned, connect, monkeypatch):
    monkeypatch.setattr(GrpcEngine, "_deliver", die)
    with pytest.raises(RolltapError, match="could not handle its stream"):
        generate(connect(canned(), max_attempts=1, health_interval=3600))


def test_a_dead_writer_of_a_workers_stream_fails_its_rollouts(canned, connect, monkeypatch):
    async def die_at_the_first_submission(engine, call):
        await engine._has_news.wait()
        die()

    monkeypatch.setattr(GrpcEngine, "_write", die_at_the_first_submission)
    with pytest.raises(RolltapError, match="could not handle its stream"):
        generate(connect(canned(), max_attempts=1, health_interval=3600))


def test_a_dead_task_that_recomputes_activations_stops_the_router(canned, telemetry, monkeypatch, tmp_path):
    sampler, scorer = canned(engine_options=True), canned(hooks=["resid_post"], score=True)
    config = RouterConfig((sampler.url, scorer.url), port=0, data_dir=tmp_path, telemetry=telemetry)
    monkeypatch.setattr(Rescorer, "score", die)

    async def serve():
        async with app.serve(config) as server, AsyncClient(server.address) as client:
            await client.generate([[4, 5]], **LATER)
            await asyncio.sleep(30)

    with pytest.raises(RolltapError, match="recomputes activations failed with ZeroDivisionError"):
        run(serve())
