"""The commands as processes: how they fail to start, and how they stop."""

import os
import signal
import socket
from collections import defaultdict
from pathlib import Path

import psutil
import pytest
import typer.main
from typer.testing import CliRunner

from rolltap.cli import running
from rolltap.cli.main import app
from rolltap.client import Capture, Client, TelemetryClient
from rolltap.serving.monitoring.config import MonitoringConfig
from rolltap.serving.process.startup import reachable
from tests.support.canned import CannedWorker
from tests.support.services import eventually, in_process, one_line_error, process, run_command, up


@pytest.fixture(autouse=True)
def _outside_the_checkout(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def busy_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield listener.getsockname()[1]


@pytest.mark.parametrize(
    ("arguments", "flag"),
    [
        (["router", "--worker", "grpc://127.0.0.1:1"], "--port"),
        (["worker", "--model", "m"], "--port"),
        (["telemetry"], "--port"),
        (["up", "--model", "m", "--telemetry-port", 0], "--port"),
        (["up", "--model", "m", "--port", 0], "--telemetry-port"),
        (["up", "--model", "m", "--port", 0, "--telemetry-port", 0], "--http-port"),
    ],
)
def test_a_busy_port_gets_one_line(busy_port, tmp_path, arguments, flag):
    line = one_line_error(run_command(*arguments, flag, busy_port, ROLLTAP_DATA_DIR=str(tmp_path)))
    assert f"{busy_port} is in use" in line
    assert f"another {flag}" in line


@pytest.mark.slow
def test_an_unknown_model_gets_one_line(tmp_path):
    missing = tmp_path / "no-such-model"
    for arguments in (
        ["up", "--telemetry-port", 0, "--http-port", 0, "--data-dir", tmp_path],
        ["router", "--worker=grpc://127.0.0.1:1"],
    ):
        line = one_line_error(run_command(*arguments, "--port", 0, "--model", missing))
        assert str(missing) in line
        assert "no such folder" in line


def test_a_worker_without_a_scheme_gets_one_line():
    assert "grpc://HOST:PORT" in one_line_error(run_command("router", "--port", 0, "--worker", "127.0.0.1:1"))


def test_every_flag_has_its_environment_variable():
    for name, command in typer.main.get_command(app).commands.items():
        assert command.context_settings["auto_envvar_prefix"] == "ROLLTAP"
        for option in command.params:
            if option.param_type_name == "option" and option.allow_from_autoenv:
                # Unless it is given, the variable is named after the parameter.
                variable = option.envvar or f"ROLLTAP_{option.name.upper()}"
                assert variable == f"ROLLTAP_{option.opts[0][2:].replace('-', '_').upper()}", name


def test_a_variable_means_the_same_to_every_command():
    readers = defaultdict(set)
    for name, command in typer.main.get_command(app).commands.items():
        for option in command.params:
            if option.param_type_name == "option" and (option.allow_from_autoenv or option.envvar):
                readers[option.opts[0]].add(name)
    services = {"up", "router", "worker", "telemetry", "ui"}
    assert {flag for flag, names in readers.items() if len(names) > 1 and names - services} == {
        *("--router", "--telemetry", "--token", "--tls-ca", "--tls-cert", "--tls-key", "--tls-server-name"),
        *("--chat-template", "--chat-template-kwargs", "--device", "--json", "--trust-remote-code", "--wait"),
    }


def test_a_containers_first_process_ends_on_a_signal_while_it_starts(monkeypatch):
    actions, statuses = {}, []
    with monkeypatch.context() as patched:
        patched.delenv(running.STOP_WITH_STDIN, raising=False)
        patched.setattr(running, "start_logging", lambda *_: None)
        patched.setattr(signal, "signal", actions.__setitem__)
        patched.setattr(os, "getpid", lambda: 1)
        patched.setattr(os, "_exit", statuses.append)
        running.prepare_service("telemetry", MonitoringConfig())
        for number in (signal.SIGINT, signal.SIGTERM):
            actions[number](number, None)
    assert statuses == [130, 143]


def test_ups_services_call_a_wildcard_address_on_loopback():
    assert {reachable(each) for each in ("0.0.0.0:7401", "[::]:7401", ":7401")} == {"127.0.0.1:7401"}
    assert [reachable(each) for each in ("[::1]:7401", "store:7401")] == ["[::1]:7401", "store:7401"]


def test_the_router_reads_its_environment_and_never_loads_torch(tiny_llama, monkeypatch):
    with in_process(CannedWorker(tiny_llama).listening()) as worker:
        monkeypatch.setenv("ROLLTAP_WORKER", worker.url)
        with process("router") as router, Client(router.address) as client:
            assert len(client.generate(["a"], n=2)) == 2
            libraries = {Path(region.path).name for region in psutil.Process(router.process.pid).memory_maps()}
    assert any("tokenizers" in name for name in libraries)
    assert not any("torch" in name for name in libraries)


def alive(processes):
    return [child for child in processes if child.is_running() and child.status() != psutil.STATUS_ZOMBIE]


@pytest.mark.slow
def test_ctrl_c_stores_what_was_captured_and_leaves_no_process(tiny_llama, tmp_path):
    with up("--model", tiny_llama, "--workers", 2, "--data-dir", tmp_path) as services:
        children = psutil.Process(services.pid).children(recursive=True)
        assert len(children) == 4
        with Client(services.router) as client:
            rollouts = client.generate([[1, 2], [3, 4]], max_tokens=4, ignore_eos=True, capture=Capture(["resid_post"]))
        services.send_signal(signal.SIGINT)
        assert services.wait() == 0
        assert not alive(children)
    with process("telemetry", "--data-dir", tmp_path) as service, TelemetryClient(service.address) as store:
        assert [store.read(rollout.request_id, "resid_post", 2).shape for rollout in rollouts] == [(5, 32)] * 2


@pytest.mark.slow
def test_services_do_not_outlive_a_killed_up(tiny_llama, tmp_path):
    with up("--model", tiny_llama, "--data-dir", tmp_path) as services:
        children = psutil.Process(services.pid).children(recursive=True)
        assert len(alive(children)) == 3
        services.kill()
        eventually(lambda: not alive(children))


@pytest.mark.parametrize("name", typer.main.get_command(app).commands)
def test_help_prints_each_flags_text_as_it_was_written(name):
    result = CliRunner().invoke(app, [name, "--help"], catch_exceptions=False)
    printed = "".join(result.output.split())
    for parameter in typer.main.get_command(app).commands[name].params:
        if not parameter.hidden:
            assert "".join((parameter.help or "").split()) in printed
