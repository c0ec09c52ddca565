import shutil
from types import SimpleNamespace

import pytest
import trustme

from rolltap.client import Client, TelemetryClient, Tls
from tests.clients.toolchains import Go, TypeScript
from tests.support.models import tiny_model
from tests.support.services import up
from tests.support.templates import template_path

TOKEN, ADMIN_TOKEN = "client-secret", "admin-secret"
SERVER_NAME = "rolltap.test"


@pytest.fixture(scope="session")
def go(tmp_path_factory):
    return Go(tmp_path_factory.mktemp("go"))


@pytest.fixture(scope="session")
def typescript(tmp_path_factory):
    return TypeScript(tmp_path_factory.mktemp("typescript"))


@pytest.fixture(params=["go", "typescript"])
def language(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="session", params=["plain", "mutual_tls"])
def services(request, tmp_path_factory):
    """A router, a worker and telemetry. `environment` lets a program in as a client; the Python clients are admins."""
    folder = tmp_path_factory.mktemp("services")
    model = tiny_model(folder / "model")
    shutil.copy(template_path("qwen3"), folder / "model/chat_template.jinja")
    flags = ["--model", model, "--data-dir", folder / "data", "--token", TOKEN, "--admin-token", ADMIN_TOKEN]
    settings = certificates(folder) if request.param == "mutual_tls" else {}
    if settings:
        flags += [f"--tls-{name.replace('_', '-')}={value}" for name, value in settings.items()]
        flags += ["--tls-client-ca", settings["ca"]]
    access = {"token": ADMIN_TOKEN, "tls": Tls(**settings) if settings else False}
    environment = {f"ROLLTAP_TLS_{name.upper()}": value for name, value in settings.items()}
    with (
        up(*flags, ROLLTAP_DEVICE="cpu") as running,
        Client(running.router, **access) as client,
        TelemetryClient(running.telemetry, **access) as store,
    ):
        yield SimpleNamespace(
            router=running.router,
            telemetry=running.telemetry,
            client=client,
            store=store,
            access=access,
            environment={**environment, "ROLLTAP_TOKEN": f"{TOKEN}\n"},
        )


def certificates(folder):
    authority = trustme.CA()
    identity = authority.issue_cert(SERVER_NAME)
    pems = {"ca": authority.cert_pem, "cert": identity.cert_chain_pems[0], "key": identity.private_key_pem}
    for name, pem in pems.items():
        pem.write_to_path(folder / f"{name}.pem")
    return {name: str(folder / f"{name}.pem") for name in pems} | {"server_name": SERVER_NAME}
