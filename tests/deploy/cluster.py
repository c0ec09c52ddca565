"""A real kube-apiserver on loopback. It validates, admits and stores objects; no controller or kubelet runs."""

import json
import secrets
import shutil
import subprocess
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest
import trustme

from tests.support.services import eventually
from tests.support.valkey import free_port

ROOT = Path(__file__).parents[2]
CHART = ROOT / "deploy/helm/rolltap"
TOOLS = ROOT / "build/deploy/bin"


def tool(name):
    if not (program := shutil.which(name, path=TOOLS) or shutil.which(name)):
        pytest.fail(f"needs {name} on PATH or in build/deploy/bin: see docs/operate/kubernetes.md")
    return program


class RefusedError(Exception):
    pass


def output(*command, stdin=None, env=None):
    result = subprocess.run([*map(str, command)], input=stdin, env=env, capture_output=True, text=True)
    if result.returncode:
        raise RefusedError(result.stderr)
    return result.stdout


@contextmanager
def background(command, log, env=None):
    with (
        log.open("w") as file,
        subprocess.Popen([*map(str, command)], stdout=file, stderr=file, env=env, cwd=log.parent) as process,
    ):
        try:
            yield process
        finally:
            process.kill()


class Namespace:
    """Holds one release, called rolltap."""

    def __init__(self, folder, name):
        self.name = name
        self._env = {"KUBECONFIG": str(folder / "kubeconfig"), "HOME": str(folder)}

    def kubectl(self, *arguments, stdin=None):
        return output(tool("kubectl"), "--namespace", self.name, *arguments, stdin=stdin, env=self._env)

    def helm(self, *arguments, stdin=None):
        return output(tool("helm"), "--namespace", self.name, *arguments, stdin=stdin, env=self._env)

    def install(self, values):
        """Installs or upgrades."""
        return self.helm("upgrade", "--install", "rolltap", CHART, "--values", "-", stdin=json.dumps(values))

    def create(self, *objects, dry_run="none"):
        items = json.dumps({"apiVersion": "v1", "kind": "List", "items": objects})
        self.kubectl("create", "--validate=strict", f"--dry-run={dry_run}", "--filename", "-", stdin=items)

    def create_secret(self, name, data):
        self.create({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": name}, "stringData": data})

    def get(self, kind):
        items = json.loads(self.kubectl("get", kind, "--output", "json"))["items"]
        return {item["metadata"]["name"].removeprefix("rolltap-"): item for item in items}


@contextmanager
def api_server(folder):
    """Yields the default namespace."""
    authority, token, port = trustme.CA(), secrets.token_hex(), free_port()
    identity, signing_key = folder / "server.pem", folder / "signing.pem"
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(identity)
    authority.cert_pem.write_to_path(folder / "ca.pem")
    authority.private_key_pem.write_to_path(signing_key)
    (folder / "tokens.csv").write_text(f"{token},admin,admin,system:masters\n")
    server = {"server": f"https://127.0.0.1:{port}", "certificate-authority": str(folder / "ca.pem")}
    config = {
        "clusters": [{"name": "test", "cluster": server}],
        "users": [{"name": "test", "user": {"token": token}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        "current-context": "test",
    }
    (folder / "kubeconfig").write_text(json.dumps(config))

    clients, peers = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
    etcd = [
        tool("etcd"),
        f"--data-dir={folder / 'etcd'}",
        f"--listen-client-urls={clients}",
        f"--advertise-client-urls={clients}",
        f"--listen-peer-urls={peers}",
    ]
    api = [
        tool("kube-apiserver"),
        f"--etcd-servers={clients}",
        "--bind-address=127.0.0.1",
        "--advertise-address=127.0.0.1",
        f"--secure-port={port}",
        "--endpoint-reconciler-type=none",
        "--service-cluster-ip-range=10.0.0.0/16",
        f"--tls-cert-file={identity}",
        f"--tls-private-key-file={identity}",
        f"--token-auth-file={folder / 'tokens.csv'}",
        "--authorization-mode=RBAC",
        "--service-account-issuer=test",
        f"--service-account-key-file={signing_key}",
        f"--service-account-signing-key-file={signing_key}",
        "--disable-admission-plugins=ServiceAccount",  # no controller makes the default account
    ]
    default = Namespace(folder, "default")
    with ExitStack() as stack:
        logs = {folder / "etcd.log": etcd, folder / "api.log": api}
        processes = {log: stack.enter_context(background(command, log)) for log, command in logs.items()}

        def ready():
            for log, process in processes.items():
                assert process.poll() is None, log.read_text()
            try:
                return default.kubectl("get", "--raw", "/readyz")
            except RefusedError:
                return False

        eventually(ready)
        yield default
