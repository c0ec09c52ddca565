import secrets
import shutil

import pytest
import trustme

from tests.deploy.cluster import Namespace, api_server
from tests.deploy.containers import Machine
from tests.support.templates import template_path

# Only its name: the Prometheus Operator's own definition is not at hand.
SERVICE_MONITOR = {
    "apiVersion": "apiextensions.k8s.io/v1",
    "kind": "CustomResourceDefinition",
    "metadata": {"name": "servicemonitors.monitoring.coreos.com"},
    "spec": {
        "group": "monitoring.coreos.com",
        "scope": "Namespaced",
        "names": {"kind": "ServiceMonitor", "plural": "servicemonitors"},
        "versions": [
            {
                "name": "v1",
                "served": True,
                "storage": True,
                "schema": {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}},
            }
        ],
    },
}


@pytest.fixture(scope="session")
def cluster(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cluster")
    with api_server(folder) as default:
        default.create(SERVICE_MONITOR)
        default.kubectl("wait", "--for=condition=Established", "crd", "--all")
        yield folder


@pytest.fixture
def namespace(cluster):
    """Admits only pods that meet the restricted profile, and has a claim called `models`."""
    namespace = Namespace(cluster, f"test-{secrets.token_hex(4)}")
    labels = {"pod-security.kubernetes.io/enforce": "restricted"}
    claim = {"accessModes": ["ReadOnlyMany"], "resources": {"requests": {"storage": "1Gi"}}}
    namespace.create(
        {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": namespace.name, "labels": labels}},
        {"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": {"name": "models"}, "spec": claim},
    )
    return namespace


@pytest.fixture
def machine(tmp_path):
    with Machine(tmp_path) as machine:
        yield machine


@pytest.fixture
def model(machine, tiny_llama):
    """A model with a chat template, in the volume `models`."""
    folder = shutil.copytree(tiny_llama, machine.volume("models") / "tiny")
    shutil.copy(template_path("qwen2_5"), folder / "chat_template.jinja")
    return str(folder)


@pytest.fixture
def authority(namespace):
    """Has signed the certificate in the Secret `tls`."""
    authority = trustme.CA()
    identity = authority.issue_cert("rolltap")
    pems = {"ca.crt": authority.cert_pem, "tls.crt": identity.cert_chain_pems[0], "tls.key": identity.private_key_pem}
    namespace.create_secret("tls", {name: pem.bytes().decode() for name, pem in pems.items()})
    return authority
