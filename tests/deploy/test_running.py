"""The chart's commands and environments, as the API server has them, run as local processes."""

import socket
import ssl

import pytest
import trustme

from rolltap._wire.tls import client_context
from rolltap.client import (
    Capture,
    Client,
    PermissionDeniedError,
    TelemetryClient,
    Tls,
    UnauthenticatedError,
    UnavailableError,
)
from tests.deploy import pods
from tests.deploy.containers import http_get
from tests.deploy.jobs import PROMPT, await_workers, check_capture, check_rows, check_session, check_ui
from tests.deploy.stand_ins import CLICKHOUSE_PORTS
from tests.deploy.variants import ENGINES, EXTERNAL, MUTUAL_TLS, ON_CPU, REPLICATED, values
from tests.support import clickhouse
from tests.support.valkey import valkey

pytestmark = pytest.mark.deploy

ROUTER, TELEMETRY = "rolltap-router:7400", "rolltap-telemetry:7401"


def deploy(namespace, machine, *layers):
    namespace.install(values(ON_CPU, *layers))
    machine.start(pods.containers(namespace, machine))
    return pods.read_secrets(namespace).get("rolltap-auth")


def connect(machine, token, tls=None):
    """The router's client and the telemetry service's."""
    router = Client(machine.addresses[ROUTER], token=token, tls=tls, retry_seconds=0)
    store = TelemetryClient(machine.addresses[TELEMETRY], token=token, tls=tls)
    return machine.enter_context(router), machine.enter_context(store)


def trusting(authority, folder):
    authority.cert_pem.write_to_path(folder / "ca.pem")
    return {"ca": folder / "ca.pem", "server_name": "rolltap"}


def answers(machine, name, tls):
    """Whether the server that a Service leads to replies, over TLS, to a caller with these settings."""
    with socket.create_connection(machine.addresses[name].split(":")) as plain:
        try:
            with client_context(tls).wrap_socket(plain, server_hostname=tls.server_name) as connection:
                connection.sendall(b"PING\r\n" if "valkey" in name else b"GET /health HTTP/1.0\r\n\r\n")
                return bool(connection.recv(1))
        except OSError:
            return False


def test_embedded_stores(namespace, machine, model):
    secrets = deploy(namespace, machine)
    (client, store), (admin, _) = connect(machine, secrets["token"]), connect(machine, secrets["admin-token"])
    await_workers(admin)
    check_capture(client, store, model)
    check_session(client, client)
    check_ui(machine.addresses["rolltap-ui:7470"], secrets["token"])
    with pytest.raises(PermissionDeniedError):
        client.flush_cache()
    with pytest.raises(UnauthenticatedError):
        connect(machine, None)[0].generate([PROMPT])

    for container in machine.containers:
        assert "rolltap-metrics:7490" in container.names
        assert "rolltap_" in http_get(f"http://{container.host}:7490/metrics")
    for component in ("ui", "router", "worker", "telemetry"):
        machine.stop(component)
    assert (machine.volume("rolltap-router") / "sessions/sessions.sqlite").exists()
    assert any(machine.volume("rolltap-telemetry").iterdir())


def test_replicas_on_the_chart_s_servers_with_mutual_tls(namespace, machine, model, authority, tmp_path):
    secrets = deploy(namespace, machine, REPLICATED, MUTUAL_TLS)
    authority.issue_cert("trainer").private_key_and_cert_chain_pem.write_to_path(tmp_path / "trainer.pem")
    tls = Tls(**trusting(authority, tmp_path), cert=tmp_path / "trainer.pem")
    admin, _ = connect(machine, secrets["admin-token"], tls)
    await_workers(admin)
    with (
        Client(f"{machine.find('router')[1].host}:7400", token=secrets["token"], tls=tls) as other_router,
        TelemetryClient(f"{machine.find('telemetry')[1].host}:7401", token=secrets["token"], tls=tls) as other_store,
    ):
        check_capture(admin, other_store, model)
        check_session(admin, other_router)
    with pytest.raises(UnavailableError):
        connect(machine, secrets["token"], Tls(**trusting(authority, tmp_path)))[0].generate([PROMPT])

    [server] = machine.find("valkey")
    assert not machine.passes(server, server.probes[0], REDISCLI_AUTH="wrong")
    assert any(machine.volume("rolltap-valkey").glob("appendonlydir/*"))


def test_engines_and_external_servers_with_tls(namespace, machine, model, authority, tmp_path):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    server = machine.enter_context(clickhouse.front(tmp_path, context))
    machine.addresses["clickhouse.example"] = f"127.0.0.1:{server.server_port}"
    machine.addresses["valkey.example"] = machine.enter_context(valkey(tmp_path / "valkey")).removeprefix("redis://")
    tokens = {name: f"{name}-0123456789abcdef" for name in ("token", "admin-token", "engine-token")}
    namespace.create_secret("tokens", tokens)
    namespace.create_secret("login", {"password": clickhouse.PASSWORD})
    namespace.create_secret("store", {"url": "redis://valkey.example/0"})
    settings = {
        "tls": {"existingSecret": "tls"},
        "clickhouse": {"external": {"user": clickhouse.USER}},
        "router": {"args": ["--policy=round_robin"]},
    }
    assert deploy(namespace, machine, ENGINES, EXTERNAL, settings) is None

    admin, store = connect(machine, tokens["admin-token"], Tls(**trusting(authority, tmp_path)))
    await_workers(admin, 3)
    for _ in range(3):
        [rollout] = admin.generate([PROMPT], max_tokens=4, capture=Capture(["resid_post"], [1], allow_recompute=True))
        check_rows(rollout, store, model)
    for engine in ("sglang", "vllm"):
        [container] = machine.find(engine)
        assert container.stand_in.bodies
        assert container.stand_in.key == tokens["engine-token"]


def start_other_servers(namespace, machine, *layers):
    """Starts the pods that are not rolltap's own services."""
    namespace.install(values(REPLICATED, *layers))
    machine.start([each for each in pods.containers(namespace, machine) if each.command[:1] != ["rolltap"]])


@pytest.mark.parametrize("mutual", [False, True])
def test_the_chart_s_other_servers_take_only_tls(namespace, machine, model, authority, tmp_path, mutual):
    start_other_servers(namespace, machine, ENGINES, {"tls": {"existingSecret": "tls", "mutual": mutual}})
    authority.issue_cert("caller").private_key_and_cert_chain_pem.write_to_path(tmp_path / "known.pem")
    trustme.CA().issue_cert("caller").private_key_and_cert_chain_pem.write_to_path(tmp_path / "unknown.pem")
    trust = trusting(authority, tmp_path)
    for name in ("rolltap-valkey:6379", "rolltap-clickhouse:8443", "rolltap-vllm:8000", "rolltap-sglang:8000"):
        assert answers(machine, name, Tls(**trust, cert=tmp_path / "known.pem"))
        for cert in (None, tmp_path / "unknown.pem"):
            assert answers(machine, name, Tls(**trust, cert=cert)) == (not mutual or "sglang" in name), (name, cert)
    [server] = machine.find("clickhouse")
    ports = (*CLICKHOUSE_PORTS.values(), 8443, 9440)
    assert {port for port in ports if machine.passes(server, {"tcpSocket": {"port": port}})} == {8443, 9440}


def test_the_chart_s_stores_start_without_tls(namespace, machine):
    start_other_servers(namespace, machine)
    assert http_get(f"http://{machine.addresses['rolltap-clickhouse:8123']}/ping") == "Ok.\n"
