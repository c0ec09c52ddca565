"""Tokens and mutual TLS from end to end, and what happens where they do not fit."""

import asyncio
import pickle
from contextlib import closing
from dataclasses import replace

import aiohttp
import pytest
import torch
from aiohttp import web

from rolltap._wire.credentials import Credentials
from rolltap._wire.sender import Sender
from rolltap._wire.tls import server_context
from rolltap.client import Capture, Client, TelemetryClient, Tls, UnauthenticatedError, UnavailableError
from rolltap.data import ActivationDataset
from rolltap.router.store.valkey import open_valkey
from rolltap.serving.auth.access import Access
from rolltap.serving.process.startup import StartupError
from rolltap.serving.server import listen
from rolltap.tap import tap
from rolltap.v1 import telemetry_pb2
from tests.serving.auth.secured import ADMIN, CLIENT, WRONG, fetch
from tests.support import tapping
from tests.support.canned import router
from tests.support.certificates import Authority
from tests.support.reference import assert_close
from tests.support.services import eventually, in_process
from tests.support.sglang import FakeSglang
from tests.support.sglang_rollout import token_at
from tests.support.valkey import free_port, valkey

CAPTURE = Capture(["resid_post"], [tapping.LAYER])


def test_activations_and_weights_cross_every_hop(secured, tls, tiny_llama):
    with Client(secured.router, token=ADMIN, tls=tls) as admin:
        admin.update_weights(tapping.load(tiny_llama).state_dict(), version="next")
    with Client(secured.router, token=CLIENT, tls=tls) as client:
        [rollout] = client.generate([[5, 6, 7]], max_tokens=3, ignore_eos=True, capture=CAPTURE)
    with TelemetryClient(secured.telemetry, token=CLIENT, tls=tls) as store:
        rows = store.read(rollout.request_id, "resid_post", tapping.LAYER, wait=60)
    assert rollout.weight_versions[0].version == "next"
    assert_close(rows, tapping.solo(tiny_llama, [5, 6, 7, *rollout.token_ids[:-1].tolist()])[0])


def test_tap_reads_the_environment_and_a_pickled_client_does_not(secured, tls, tiny_llama, monkeypatch):
    model = tapping.load(tiny_llama)
    for name, value in {"token": CLIENT, **{f"tls_{name}": value for name, value in vars(tls).items()}}.items():
        monkeypatch.setenv(f"ROLLTAP_{name.upper()}", str(value))
    with pytest.raises(UnauthenticatedError), tap(model, secured.telemetry, CAPTURE, token=WRONG):
        pytest.fail("the model would run for nothing")
    with tap(model, secured.telemetry, CAPTURE) as taken, torch.no_grad():
        model(torch.tensor([[8, 9]]))
    with TelemetryClient(secured.telemetry) as store:
        pickled = pickle.dumps(store)
    monkeypatch.undo()
    monkeypatch.setenv("ROLLTAP_TOKEN", WRONG)
    with pickle.loads(pickled) as store:
        dataset = ActivationDataset(store, taken.request_ids, "resid_post", tapping.LAYER, batch_size=2)
        monkeypatch.setattr(dataset, "_pid", 0)  # as in a forked loader, which reads through a subprocess
        [batch] = dataset
    assert_close(batch.activations[batch.positions.argsort()].numpy(), tapping.solo(tiny_llama, [8, 9])[0])


def test_both_ends_check_the_other(secured, tls, tmp_path):
    with Client(secured.router, token=ADMIN, tls=tls, retry_seconds=0) as client:
        assert len(client.workers()) == 1
    assert fetch(secured.http, tls, "GET /health").status == 200
    stranger = Authority(tmp_path).issue("trainer.test")
    faults = [
        replace(tls, cert=None, key=None),
        replace(tls, cert=stranger.cert, key=stranger.key),
        replace(tls, ca=stranger.ca),
        replace(tls, server_name="other.test"),
        False,
    ]
    for fault in faults:
        with Client(secured.router, token=ADMIN, tls=fault, retry_seconds=0) as client, pytest.raises(UnavailableError):
            client.workers()
        with pytest.raises(aiohttp.ClientError):
            fetch(secured.http, fault, "GET /health")


def test_a_renewed_certificate_needs_no_restart(tiny_llama, tmp_path_factory, caplog):
    old, new = (Authority(tmp_path_factory.mktemp("authority")).issue("127.0.0.1") for _ in range(2))

    def check(trusted):
        with Client(address, tls=Tls(ca=trusted), retry_seconds=0) as client:
            assert client.workers() == []
        assert fetch(address.http, Tls(ca=trusted), "GET /health").status == 503  # it has no worker

    with router(model=tiny_llama, http_port=0, access=Access(tls_cert=old.cert, tls_key=old.key)) as address:
        check(old.ca)
        new.cert.replace(old.cert)
        check(old.ca)
        assert "keeping the certificate" in caplog.text
        new.key.replace(old.key)
        check(new.ca)
        check(new.ca)


def test_a_refused_sender_says_so_and_keeps_its_data(caplog):
    class Inbox:
        def __getattr__(self, _):
            return self.write

        async def write(self, request, context):
            received.extend(record.request_id for record in request.records)
            return telemetry_pb2.WriteResponse()

    received, port = [], free_port()
    services = {telemetry_pb2.DESCRIPTOR.services_by_name["TelemetryService"]: Inbox()}
    with closing(Sender(f"127.0.0.1:{port}", credentials=Credentials(ADMIN))) as sender:
        with in_process(listen("127.0.0.1", port, services, access=Access(CLIENT))):
            sender.send_record(telemetry_pb2.RequestRecord(request_id="kept"))
            eventually(lambda: "refuses the token" in caplog.text)
            with pytest.raises(UnauthenticatedError, match="has not acknowledged"):
                sender.flush(0)
        with in_process(listen("127.0.0.1", port, services, access=Access(CLIENT, ADMIN))):
            sender.flush(60)
    assert received == ["kept"] and "canary" not in caplog.text


def test_a_worker_that_refuses_the_router_is_down_and_says_why(secured, access, tls, tiny_llama):
    with (
        router(model=tiny_llama, access=replace(access, admin_token=None)) as address,
        Client(address, token=CLIENT, tls=tls) as client,
    ):
        status = client.add_worker(f"grpc://{secured.worker}")
    assert status.state == "down" and "--admin-token" in status.detail


@pytest.mark.parametrize("engine_token", ["engine-key", None])
def test_an_https_engine_gets_its_own_token_and_no_other(access, tls, tiny_llama, engine_token):
    seen = set()

    @web.middleware
    async def api_key(request, handler):
        seen.add(header := request.headers.get("Authorization"))
        return await handler(request) if header == "Bearer engine-key" else web.Response(status=401)

    with (
        in_process(FakeSglang(tiny_llama).listening(server_context(access.listening), [api_key])) as engine,
        router(model=tiny_llama, access=access, engine_token=engine_token) as address,
        Client(address, token=ADMIN, tls=tls) as client,
    ):
        status = client.add_worker(engine.url)
        if engine_token:
            [rollout] = client.generate([[1, 2]], max_tokens=2)
            assert rollout.token_ids.tolist() == [token_at(2), token_at(3)]
        else:
            assert "--engine-token" in status.detail
    assert seen == {engine_token and f"Bearer {engine_token}"}


def test_valkeys_certificate_may_have_another_name_than_the_host(authority, tmp_path):
    own, port = authority.issue("store.test"), free_port()
    settings = ["--tls-port", port, "--tls-cert-file", own.cert, "--tls-key-file", own.key, "--tls-auth-clients", "no"]

    async def ping(query):
        async with open_valkey(f"rediss://127.0.0.1:{port}{query}", Tls(ca=own.ca)) as store:
            return await store.client.ping()

    with valkey(tmp_path, *settings):
        assert asyncio.run(ping("?ssl_server_name=store.test"))
        for query in ("", "?ssl_server_name=other.test"):
            with pytest.raises(StartupError, match="mismatch"):
                asyncio.run(ping(query))


def test_valkey_takes_the_routers_certificate(access, authority, tls, tiny_llama, tmp_path):
    own, port = authority.issue("127.0.0.1"), free_port()
    settings = ["--tls-port", port, "--tls-cert-file", own.cert, "--tls-key-file", own.key]
    with (
        valkey(tmp_path, *settings, "--tls-ca-cert-file", own.ca, "--tls-auth-clients", "yes"),
        router(model=tiny_llama, access=access, store=f"rediss://127.0.0.1:{port}") as address,
        Client(address, token=CLIENT, tls=tls) as client,
    ):
        session = client.create_session()
        assert [each.id for each in client.sessions()] == [session.id]
