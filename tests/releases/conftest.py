"""Each release's own code, taken from git, and the data that it writes."""

import io
import json
import os
import pickle
import subprocess
import sys
import tarfile
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import SimpleNamespace

import pytest

from rolltap.cli.children import Child
from tests.support.models import tiny_model
from tests.support.templates import template_path
from tests.support.valkey import free_port, valkey

# The commit of each release, oldest first.
RELEASES = ["77ff5a7"]
STORES = ["sqlite", "valkey"]

ROOT = Path(__file__).parents[2]
SOURCES = ("clients/python", "services")


class Code:
    """Runs programs on the rolltap in one folder."""

    def __init__(self, folder):
        self.folder = folder
        self.environment = {"PYTHONPATH": os.pathsep.join(str(folder / source) for source in SOURCES)}

    def python(self, *arguments):
        command = [sys.executable, *map(str, arguments)]
        result = subprocess.run(command, capture_output=True, env=os.environ | self.environment)
        assert result.returncode == 0, result.stderr.decode()
        return result.stdout

    def trainer(self, command, services, store, job):
        addresses = services.routers[store], services.telemetry
        output = self.python(Path(__file__).with_name("trainer.py"), command, *addresses, services.model, job)
        if command == "read":
            found = pickle.loads(output)
            assert Path(found.pop("client")).is_relative_to(self.folder)
            return found
        return json.loads(job.read_text())

    @contextmanager
    def services(self, site, *worker_flags):
        """A telemetry service, and a router with a worker of its own on each kind of store."""
        with ExitStack() as stack:

            def start(name, *arguments, port=0):
                child = Child(name, ["--port", port, *arguments], self.environment)
                stack.callback(child.stop)
                return child

            telemetry = start("telemetry", "--data-dir", site.folder / "sqlite").wait_until_ready()
            shared = ("--model", site.model, "--telemetry", telemetry)
            workers = [start("worker", *shared, *worker_flags, port=site.worker_ports[store]) for store in STORES]
            routers = {}
            for store, worker in zip(STORES, workers, strict=True):
                flags = ["--data-dir", site.folder / store, "--chat-template", template_path("qwen3"), "--record-all"]
                flags += ["--store", site.valkey] if store == "valkey" else []
                routers[store] = start("router", *shared, *flags, "--worker", f"grpc://{worker.wait_until_ready()}")
            addresses = {store: router.wait_until_ready() for store, router in routers.items()}
            yield SimpleNamespace(telemetry=telemetry, routers=addresses, model=site.model)


@pytest.fixture(scope="package")
def today():
    return Code(ROOT)


@pytest.fixture(scope="package", params=RELEASES)
def release(request, tmp_path_factory):
    archive = subprocess.run(["git", "-C", ROOT, "archive", request.param, *SOURCES], capture_output=True)
    assert archive.returncode == 0, f"this test needs the repository's whole history: {archive.stderr.decode()}"
    folder = tmp_path_factory.mktemp("release")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(folder, filter="data")
    return Code(folder)


@pytest.fixture(scope="package")
def site(release, tmp_path_factory):
    """Where the services run, with what the release stored there, and what its client read back."""
    folder = tmp_path_factory.mktemp("site")
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16, "head_dim": 8}
    model = tiny_model(folder / "model", "qwen3_moe", **experts)
    with valkey(folder / "server") as url:
        ports = {store: free_port() for store in STORES}
        site = SimpleNamespace(folder=folder, model=model, valkey=url, worker_ports=ports, jobs={}, stored={})
        with release.services(site) as services:
            for store in STORES:
                site.jobs[store] = release.trainer("work", services, store, folder / f"{store}.json")
                site.stored[store] = release.trainer("read", services, store, folder / f"{store}.json")
            for kind in ("safetensors", "parquet"):
                flags = ["--telemetry", services.telemetry, "--hook", "resid_post", "--format", kind]
                release.python(
                    "-m", "rolltap.cli", "export", *site.jobs["sqlite"]["requests"], *flags, "-o", folder / kind
                )
        yield site
