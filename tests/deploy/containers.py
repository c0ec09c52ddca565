"""Containers as local processes. Each has a loopback address of its own, so it keeps its ports."""

import itertools
import os
import random
import re
import socket
import ssl
import subprocess
import sys
import urllib.request
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

from tests.deploy import stand_ins
from tests.deploy.cluster import TOOLS, background
from tests.support.services import eventually


@dataclass
class Container:
    component: str
    command: list[str]
    env: dict[str, str]
    mounts: dict[str, Path]
    names: list[str]  # each HOST:PORT by which others reach it
    probes: list[dict] = field(default_factory=list)  # in Kubernetes's form, with ports as numbers; startup's first
    config: str = ""  # the text of the file that it has from a ConfigMap
    host: str = ""
    stand_in: object = None
    process: subprocess.Popen | None = None
    log: Path | None = None


class Machine(ExitStack):
    def __init__(self, folder):
        super().__init__()
        self.folder, self.containers, self.addresses = folder, [], {}
        subnet = f"127.{random.randrange(1, 255)}.{random.randrange(256)}"
        self._hosts = (f"{subnet}.{number}" for number in itertools.count(1))

    def volume(self, name):
        (folder := self.folder / "volumes" / name).mkdir(parents=True, exist_ok=True)
        return folder

    def find(self, component):
        return [container for container in self.containers if container.component == component]

    def start(self, containers):
        """Returns once each has passed all of its probes. A name leads to the first replica."""
        self.containers = containers
        for container in containers:
            container.host = next(self._hosts)
            for name in container.names:
                self.addresses.setdefault(name, f"{container.host}:{name.rpartition(':')[2]}")
        # A cluster would restart a service that came before its store.
        stores = [container for container in containers if container.command[:1] != ["rolltap"]]
        for group in (stores, [container for container in containers if container not in stores]):
            for container in group:
                self._start(container)
            for container in group:
                self._await_probes(container)

    def stop(self, component):
        for container in self.find(component):
            container.process.terminate()
            assert container.process.wait() == 0, container.log.read_text()

    def _start(self, container):
        command, env = [self._local(container, word) for word in container.command], self._env(container)
        if start := stand_ins.STARTERS.get(container.component):
            container.stand_in, address = self.enter_context(start(command, env, self.volume(container.host)))
            self.addresses |= dict.fromkeys(container.names, address)
        elif container.component == "clickhouse":
            config, folder = self._local(container, container.config), self.volume(container.host)
            answers = partial(self.passes, container, container.probes[0])
            self.enter_context(stand_ins.clickhouse_image(container.host, env, config, folder, answers))
        else:
            container.log = self.folder / f"{container.component}-{container.host}.log"
            container.process = self.enter_context(background(command, container.log, env))

    def _env(self, container):
        path = os.pathsep.join(map(str, (Path(sys.executable).parent, TOOLS, os.environ["PATH"])))
        local = {name: self._local(container, value) for name, value in container.env.items()}
        return {"PATH": path, "OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1", **local}

    def _local(self, container, text):
        places = {"0.0.0.0": container.host, "127.0.0.1": container.host, **self.addresses, **container.mounts}
        return re.sub(rf"(?<![\w.-])({'|'.join(map(re.escape, places))})\b", lambda found: str(places[found[0]]), text)

    def _await_probes(self, container):
        def started():
            assert not container.process or container.process.poll() is None, container.log.read_text()
            return self.passes(container, container.probes[0])

        eventually(started)
        assert all(self.passes(container, probe) for probe in container.probes)

    def passes(self, container, probe, **env):
        if action := probe.get("exec"):
            command = [self._local(container, word) for word in action["command"]]
            return subprocess.run(command, env=self._env(container) | env, capture_output=True).returncode == 0
        action = probe.get("grpc") or probe.get("httpGet") or probe["tcpSocket"]
        address = f"{container.host}:{action['port']}"
        if container.stand_in:
            [address] = [self.addresses[name] for name in container.names if name.endswith(f":{action['port']}")]
        try:
            if "grpc" in probe:
                with grpc.insecure_channel(address) as channel:
                    request = health_pb2.HealthCheckRequest(service=action.get("service"))
                    reply = health_pb2_grpc.HealthStub(channel).Check(request)
                    return reply.status == reply.SERVING
            if "httpGet" in probe:
                http_get(f"{action['scheme'].lower()}://{address}{action['path']}")
            else:
                socket.create_connection(address.split(":")).close()
        except (OSError, grpc.RpcError):
            return False
        return True


def http_get(url):
    """Like a kubelet, it checks no certificate and presents none."""
    https = urllib.request.HTTPSHandler(context=ssl._create_unverified_context())
    with urllib.request.build_opener(urllib.request.ProxyHandler({}), https).open(url) as reply:
        return reply.read().decode()
