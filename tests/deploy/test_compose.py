"""The compose file as Compose resolves it, with the Dockerfile's entry point and environment."""

import json
import re
import secrets

import pytest

from rolltap.client import Client, TelemetryClient
from tests.deploy.cluster import ROOT, RefusedError, output, tool
from tests.deploy.containers import Container
from tests.deploy.jobs import await_workers, check_capture, check_session, check_ui

pytestmark = pytest.mark.deploy

SECRETS = {
    name: secrets.token_hex()
    for name in ("ROLLTAP_TOKEN", "ROLLTAP_ADMIN_TOKEN", "VALKEY_PASSWORD", "CLICKHOUSE_PASSWORD")
}
PORTS = {"router": 7400, "telemetry": 7401, "ui": 7470, "worker": 7410, "valkey": 6379, "clickhouse": 8123}
DOCKERFILE = (ROOT / "deploy/Dockerfile").read_text()
BASE_STAGE = re.search(r" AS base\n.*?^FROM", DOCKERFILE, re.M | re.S)[0]


def services(env, *files):
    flags = [f"--file={ROOT / 'deploy' / file}" for file in ("compose.yaml", *files)]
    config = output(tool("docker-compose"), *flags, "--env-file=/dev/null", "config", "--format=json", env=env)
    return json.loads(config.replace("$$", "$"))["services"]


def container(name, service, machine):
    command, env = service.get("command") or [], {key: value for key, value in service["environment"].items() if value}
    if "build" in service:
        assert f"FROM base AS {service['build']['target']}\n" in DOCKERFILE
        command = json.loads(re.search(r"^ENTRYPOINT (.*)", BASE_STAGE, re.M)[1]) + command
        env = dict(re.findall(r"(ROLLTAP_\w+)=(\S+)", BASE_STAGE)) | env
    mounts = {volume["target"]: machine.volume(volume["source"]) for volume in service.get("volumes", ())}
    mounts = {"/models": machine.volume("models"), "/data": machine.volume(f"{name}-image")} | mounts
    probe = {"exec": {"command": service["healthcheck"]["test"][1:]}}
    return Container(name, command, env, mounts, [f"{name}:{PORTS[name]}"], [probe])


def test_a_captured_request_passes_through(machine, model):
    found = services({**SECRETS, "ROLLTAP_MODEL": "/models/tiny"})
    assert {port["host_ip"] for service in found.values() for port in service.get("ports", ())} == {"127.0.0.1"}
    machine.start([container(name, service, machine) for name, service in found.items()])
    with (
        Client(machine.addresses["router:7400"], token=SECRETS["ROLLTAP_ADMIN_TOKEN"]) as client,
        TelemetryClient(machine.addresses["telemetry:7401"], token=SECRETS["ROLLTAP_TOKEN"]) as store,
    ):
        await_workers(client)
        check_capture(client, store, model)
        check_session(client, client)
    check_ui(machine.addresses["ui:7470"], SECRETS["ROLLTAP_TOKEN"])


@pytest.mark.parametrize("missing", SECRETS)
def test_no_secret_has_a_default(missing):
    with pytest.raises(RefusedError, match=missing):
        services({**SECRETS, missing: ""})


@pytest.mark.parametrize(("setting", "gpus"), [("", 1), ("4", 4)])
def test_the_second_file_runs_vllm_on_gpus(setting, gpus):
    worker = services({**SECRETS, "WORKER_GPUS": setting}, "compose.gpu.yaml")["worker"]
    assert f" AS {worker['build']['target']}\n" in DOCKERFILE
    assert worker["build"]["target"] == "vllm"
    assert worker["command"] == ["worker", "--backend=vllm", f"--backend-option=tensor_parallel_size={gpus}"]
    assert worker["environment"]["ROLLTAP_DEVICE"] == "cuda"
    [devices] = worker["deploy"]["resources"]["reservations"]["devices"]
    assert (devices["count"], devices["capabilities"]) == (gpus, ["gpu"])
    assert "tmpfs" not in worker
    assert worker["healthcheck"]["test"][-1] == "7410"
