"""`rolltap up`, which runs every service on one machine."""

import itertools
import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated, Any, NoReturn

import typer

from rolltap.cli.children import Child, ChildFailed
from rolltap.cli.extras import check_extra
from rolltap.cli.flags.access import AccessFlags, TrustRemoteCode, share_access
from rolltap.cli.flags.backend import (
    BackendName,
    BackendOptions,
    MaxAdapterRank,
    MaxAdapters,
    parse_backend_options,
    ranks,
)
from rolltap.cli.flags.common import ClickHouse, DataDir, Host, Port, RecordAll, RetentionDays
from rolltap.cli.flags.lifecycle import ReplicaLifecycle, pass_to_children
from rolltap.cli.flags.monitoring import Monitoring, child_flags
from rolltap.cli.running import ready_prefix, watch_parent
from rolltap.serving.process.startup import StartupError, check_port, reachable
from rolltap.worker.config import WorkerConfig


def up(
    model: Annotated[str, typer.Option(help="A Hugging Face name or a folder.")],
    workers: Annotated[int, typer.Option(min=1, help="How many workers to start.")] = 1,
    backend: BackendName = "torch",
    backend_option: BackendOptions = None,
    max_adapters: MaxAdapters = None,
    max_adapter_rank: MaxAdapterRank = None,
    data_dir: DataDir = Path("rolltap-data"),
    host: Host = "127.0.0.1",
    port: Port = 7400,
    telemetry_port: Port = 7401,
    http_port: Annotated[int, typer.Option(min=0, max=65535, help="The HTTP port. 0 takes any free one.")] = 7480,
    ui_port: Annotated[
        int | None, typer.Option(min=0, max=65535, help="Also serve the web UI on this port. 0 takes any free one.")
    ] = None,
    clickhouse: ClickHouse = None,
    retention_days: RetentionDays = None,
    record_all: RecordAll = False,
    *,
    monitoring: Monitoring,
    lifecycle: ReplicaLifecycle,
    access: AccessFlags,
    trust_remote_code: TrustRemoteCode = False,
) -> None:
    """Start the telemetry service, workers and a router, and run until Ctrl-C.

    Set their other flags through the environment, such as ROLLTAP_DTYPE=bfloat16.
    """
    check_extra("all")
    if backend != "torch":
        check_extra(backend)
    options = parse_backend_options(backend_option)
    WorkerConfig(model, backend=backend, backend_options=options)  # refuses options that the backend does not take
    access.check_host(host)
    share_access(access)
    ports = {"--port": port, "--telemetry-port": telemetry_port, "--http-port": http_port, "--ui-port": ui_port or 0}
    if first := monitoring.metrics_port:  # in order: the router, the telemetry service, each worker, the UI
        count = workers + 2 + (ui_port is not None)
        if first + count - 1 > 65535:
            raise StartupError(f"--metrics-port is the first of {count} ports: choose a lower one")
        ports |= {f"--metrics-port (it takes {first + place} too)": first + place for place in range(1, count)}
        ports["--metrics-port"] = first
    ports["--health-port"] = lifecycle.health_port or 0
    for flag, value in ports.items():
        check_port(host, value, flag)
        if value and list(ports.values()).count(value) > 1:
            raise StartupError(f"two services would listen on port {value}: choose another {flag}")
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    watch_parent()
    # These go through the environment, because every user of the machine could read the URL's password in an argument.
    for variable, setting in {"ROLLTAP_CLICKHOUSE": clickhouse, "ROLLTAP_RETENTION_DAYS": retention_days}.items():
        if setting is not None:
            os.environ[variable] = str(setting)

    probes = pass_to_children(lifecycle)
    children: list[Child] = []
    places = itertools.count(1)
    # The stack stops the children in reverse order, so that the router and the workers can still flush to the telemetry
    # service.
    with ExitStack() as stack:

        def start(name: str, *arguments: object, **keywords: Any) -> Child:
            arguments += tuple(child_flags(monitoring, 0 if name == "router" else next(places)))
            children.append(Child(name, arguments, **keywords))
            stack.callback(children[-1].stop, lifecycle.stop_seconds)
            return children[-1]

        try:
            store = start("telemetry", "--host", host, "--port", telemetry_port, "--data-dir", data_dir)
            telemetry = store.wait_until_ready()
            print(ready_prefix("telemetry") + telemetry, flush=True)
            shared: tuple[str, ...] = ("--model", model, "--telemetry", reachable(telemetry))
            if trust_remote_code:
                shared += ("--trust-remote-code",)
            urls = []
            # Workers start one at a time, so that the model downloads once and a failure is reported once.
            engine = ["--backend", backend, *(f"--backend-option={pair}" for pair in backend_option or ())]
            limits = {"--max-adapters": max_adapters, "--max-adapter-rank": max_adapter_rank}
            engine += [f"{flag}={value}" for flag, value in limits.items() if value is not None]
            for share in _shares(workers, ranks(options)):
                worker = start("worker", *shared, *engine, "--host", "127.0.0.1", "--port", 0, environment=share)
                urls.append(f"--worker=grpc://{worker.wait_until_ready()}")
            listening = ("--host", host, "--port", port, "--http-port", http_port)
            switches = ["--reset-fleet", "--record-all"] if record_all else ["--reset-fleet"]
            router = start("router", *shared, *listening, "--data-dir", data_dir, *switches, *probes, *urls)
            if ui_port is not None:
                ui = start("ui", *shared, "--host", host, "--port", ui_port)
                print(ready_prefix("ui") + ui.wait_until_ready(), flush=True)
            router.wait_until_ready()
            for name, address in router.addresses.items():
                print(ready_prefix(name) + address, flush=True)
            _watch(children)
        except KeyboardInterrupt:
            pass
        except ChildFailed:
            raise typer.Exit(1) from None
        finally:
            for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
                signal.signal(number, signal.SIG_IGN)


def _shares(workers: int, ranks_each: int) -> list[dict[str, str]]:
    """Returns the environment variables that give each worker its share of the cores and GPUs.

    A worker with several ranks takes that many GPUs, from its --device on. A variable that the user has set takes
    precedence.
    """
    if workers == 1:
        return [{}]
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    count_gpus = [sys.executable, "-P", "-c", "import torch; print(torch.cuda.device_count())"]
    gpus = int(subprocess.check_output(count_gpus)) if shutil.which("nvidia-smi") else 0
    devices = [f"cuda:{index * ranks_each % gpus}" if gpus else "auto" for index in range(workers)]
    threads = str(max(1, cores // (workers * ranks_each)))
    return [{"ROLLTAP_THREADS": threads, "ROLLTAP_DEVICE": device} for device in devices]


def _watch(children: list[Child]) -> NoReturn:
    """Waits for a signal. Raises when the router, the telemetry service or the last worker ends."""
    while True:
        time.sleep(0.2)
        for child in [child for child in children if child.process.poll() is not None]:
            children.remove(child)
            ending = f"the {child.name} ended with status {child.process.returncode}"
            if child.name != "ui" and not any(other.name == child.name for other in children):
                raise StartupError(f"{ending}: see its log above, and start again")
            typer.echo(
                f"rolltap: {ending}; the other {'workers' if child.name == 'worker' else 'services'} go on", err=True
            )
