"""Settings that are refused before any port opens, and secrets that stay unprinted."""

import socket
from pathlib import Path

import pytest
from cryptography.hazmat.primitives import serialization
from typer.testing import CliRunner

from rolltap.cli.main import app
from rolltap.client import (
    Capture,
    Client,
    InvalidRequestError,
    PermissionDeniedError,
    TelemetryClient,
    Tls,
    UnauthenticatedError,
)
from rolltap.router.config import RouterConfig
from rolltap.serving.auth.access import Access
from rolltap.serving.process.startup import StartupError, split_address
from rolltap.telemetry.config import TelemetryConfig
from rolltap.worker.config import WorkerConfig
from tests.serving.auth.secured import ADMIN, CLIENT, WRONG, fetch, flags
from tests.support.canned import router
from tests.support.services import eventually, up

SERVICES = [["router"], ["worker", "--model", "m"], ["telemetry"], ["up", "--model", "m"]]


@pytest.mark.parametrize("command", SERVICES)
@pytest.mark.parametrize("host", ["0.0.0.0", "::", ""])
def test_beyond_loopback_needs_a_token(command, host, monkeypatch):
    monkeypatch.setattr(socket.socket, "bind", lambda *_: pytest.fail("it must refuse before it binds"))
    failure = CliRunner().invoke(app, [*command, "--host", host]).exception
    assert isinstance(failure, StartupError) and "--allow-unauthenticated" in str(failure)


def test_what_allows_a_host():
    for host in ("127.0.0.1", "127.8.0.1", "::1", "localhost"):
        assert TelemetryConfig(host).host == host
    for access in (Access(token="t"), Access(admin_token="t"), Access(allow_unauthenticated=True)):
        assert TelemetryConfig("0.0.0.0", access=access).host == "0.0.0.0"


def test_bad_files_give_one_line(tls, access, tmp_path):
    junk, locked = tmp_path / "junk", tmp_path / "locked"
    junk.write_text("canary")
    key = serialization.load_pem_private_key(tls.key.read_bytes(), None)
    form = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.BestAvailableEncryption(b"pw")
    locked.write_bytes(key.private_bytes(*form))
    for files, problem in [
        ({"ca": tmp_path / "gone"}, "cannot read .*gone"),
        ({"ca": tmp_path}, "cannot read .*directory"),
        ({"ca": junk}, "junk holds no PEM certificate"),
        ({"cert": junk, "key": tls.key}, "junk holds no PEM certificate"),
        ({"cert": tls.cert}, "does not hold the PEM key"),
        ({"cert": tls.cert, "key": access.tls_key}, "does not hold the PEM key"),
        ({"cert": tls.cert, "key": locked}, "locked is encrypted"),
        ({"cert": tls.cert, "key": tls.key.read_text()}, "path, not its content$"),
    ]:
        with pytest.raises(InvalidRequestError, match=problem):
            Client(tls=Tls(**files))
        failure = CliRunner().invoke(app, ["router", *(f"--tls-{name}={file}" for name, file in files.items())])
        with pytest.raises(InvalidRequestError, match=problem):
            raise failure.exception
        assert "\n" not in str(failure.exception) and "canary" not in str(failure.exception)


@pytest.mark.parametrize("name", ["tls_key", "tls_client_ca", "tls_server_name"])
def test_half_a_setting_is_refused(name):
    with pytest.raises(StartupError, match="needs --tls-c"):
        Access(**{name: "x"})


@pytest.mark.parametrize("token", ["canary x", "canary\r\nx", "canaryé", " ", b"canary"])
def test_a_bad_token_is_refused_unquoted(token):
    for make in (Client, Access):
        with pytest.raises(InvalidRequestError, match="printable ASCII") as failure:
            make(token=token)
        assert "canary" not in str(failure.value)


def test_reprs_and_help_hold_no_secret(access):
    config = RouterConfig(access=access, engine_token="canary", store="redis://:canary@127.0.0.1")
    assert "canary" not in repr([config, WorkerConfig("m", access=access), access.calling])
    secrets = {f"ROLLTAP_{name}": "canary" for name in ("TOKEN", "ADMIN_TOKEN", "ENGINE_TOKEN", "STORE")}
    for command in ("router", "up", "sql"):
        text = CliRunner().invoke(app, [command, "--help"], env=secrets).output
        assert "--token" in text and "canary" not in text


def test_malformed_http_is_logged_unquoted(tiny_llama, caplog):
    with router(model=tiny_llama, http_port=0) as address, socket.create_connection(split_address(address.http)) as raw:
        raw.sendall(b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n")
        assert b" 503 " in raw.recv(4096)  # the router has no worker
        raw.sendall(b"GET /health HTTP/1.1\r\nAuthorization: Bearer canary\x00\r\n\r\n")
        eventually(lambda: "malformed HTTP" in caplog.text)
    assert "canary" not in caplog.text


def test_commands_take_a_token_and_tls(secured, tls):
    def command(token, *arguments):
        login = [f"--tls-{name.replace('_', '-')}={value}" for name, value in vars(tls).items()]
        return CliRunner().invoke(app, [*arguments, "--token", token, *login])

    at_router, at_store = ("--router", secured.router), ("--telemetry", secured.telemetry)
    assert '"token_ids"' in command(CLIENT, "generate", "fox", "--max-tokens=2", *at_router).output
    assert isinstance(command(WRONG, "generate", "fox", *at_router).exception, UnauthenticatedError)
    assert command(CLIENT, "requests", *at_store).exit_code == 0
    for arguments, shown in [(("workers", *at_router), "serving"), (("sql", "SELECT 6 * 7", *at_store), "42")]:
        assert isinstance(command(CLIENT, *arguments).exception, PermissionDeniedError)
        assert shown in command(ADMIN, *arguments).output


@pytest.mark.slow
def test_up_with_everything_on_logs_no_secret_or_prompt(access, tls, tiny_llama, tmp_path, capfd):
    with up("--model", tiny_llama, "--data-dir", tmp_path, "--log-level", "debug", *flags(access)) as stack:
        with Client(stack.router, token=CLIENT, tls=tls) as client:
            [rollout] = client.generate(["canary prompt"], max_tokens=2, capture=Capture(["resid_post"], [0]))
            with pytest.raises(InvalidRequestError, match="temperature"):
                client.generate(["canary prompt"], stop=["canary"], temperature=-1)
        with Client(stack.router, token=WRONG, tls=tls) as client, pytest.raises(UnauthenticatedError):
            client.generate(["canary prompt"])
        for token, status in ((CLIENT, 200), (WRONG, 401)):
            body = {"prompt": "canary prompt", "max_tokens": 2}
            assert fetch(stack.http, tls, "POST /v1/completions", token, json=body).status == status
        with TelemetryClient(stack.telemetry, token=ADMIN, tls=tls) as store:
            assert len(store.read(rollout.request_id, "resid_post", 0, wait=60)) > len(rollout.token_ids)
            with pytest.raises(InvalidRequestError, match="Unknown expression identifier"):
                store.sql("SELECT canary")
        children = Path(f"/proc/{stack.pid}/task/{stack.pid}/children").read_text().split()
        assert len(children) == 3
        assert not any(b"canary" in Path(f"/proc/{pid}/cmdline").read_bytes() for pid in children)
    logs = capfd.readouterr().err
    assert "UNAUTHENTICATED" in logs and "canary" not in logs
