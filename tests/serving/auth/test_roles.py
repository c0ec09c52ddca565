"""Every RPC and route, with each kind of token."""

import importlib
import pkgutil
import re
import threading

import grpc
import numpy as np
import pytest
from grpc_health.v1 import health_pb2
from grpc_reflection.v1alpha import reflection_pb2

import rolltap.v1
from rolltap._wire import errors
from rolltap._wire.credentials import Credentials, open_channel
from rolltap.client import AsyncClient, Client, PermissionDeniedError, UnauthenticatedError
from rolltap.router.fronts.http.server import DIALECTS
from rolltap.serving.auth.access import Access, Role
from rolltap.serving.auth.roles import RPC_ROLES
from tests.serving.auth.secured import ADMIN, CLIENT, WRONG, fetch

NAMES = [each.name for each in pkgutil.iter_modules(rolltap.v1.__path__) if each.name.endswith("_pb2")]
MODULES = [health_pb2, reflection_pb2, *(importlib.import_module(f"rolltap.v1.{name}") for name in NAMES)]
SERVICES = [service for module in MODULES for service in module.DESCRIPTOR.services_by_name.values()]
RPCS = [f"/{service.full_name}/{method.name}" for service in SERVICES for method in service.methods]
TOKENS = (None, WRONG, CLIENT, ADMIN)
# Every other route needs the admin token.
CLIENT_ROUTES = (
    r" /(v1/(chat|completions|responses|models|messages)|sessions(?!.*/annotations)|generate|abort_request$|inference/"
    r"|(de)?tokenize)"
)
# No parser takes it, so a call that is let in does nothing.
GARBAGE = b"\xff"


def refusal(address, tls, rpc, token, requests=None):
    with open_channel(address, tls) as channel:
        call = channel.stream_stream(rpc)(requests or iter([GARBAGE]), metadata=Credentials(token).metadata, timeout=60)
        with pytest.raises(grpc.RpcError) as failure:
            next(call)
    assert failure.value.code() in (
        *(grpc.StatusCode.UNAUTHENTICATED, grpc.StatusCode.PERMISSION_DENIED),
        *(grpc.StatusCode.INVALID_ARGUMENT, grpc.StatusCode.INTERNAL, grpc.StatusCode.UNKNOWN),  # the garbage
    )
    error = errors.from_rpc(failure.value, address)
    assert "canary" not in str(error)
    return error.reason if isinstance(error, errors.ACCESS_ERRORS) else None


def test_the_table_lists_exactly_the_rpcs():
    assert sorted(RPC_ROLES) == sorted(RPCS)


@pytest.mark.parametrize("rpc", RPCS)
def test_every_rpc(secured, tls, rpc):
    if "Health" in rpc:
        expected = [None] * 4
    else:
        is_admin = re.search("FleetService|WorkerService|TelemetryService/(Query|Delete)", rpc)
        expected = ["UNAUTHENTICATED", "UNAUTHENTICATED", "PERMISSION_DENIED" if is_admin else None, None]
    own = secured.worker if "WorkerService" in rpc else secured.telemetry if "Telemetry" in rpc else secured.router
    for address in (secured.router, secured.worker, secured.telemetry) if rpc.startswith("/grpc.") else [own]:
        assert [refusal(address, tls, rpc, token) for token in TOKENS] == expected


def test_every_route(secured, tls):
    routes = [f"{route.method} {route.resource.canonical}" for route in secured.app.router.routes()]
    declared = {f"{route.method} {route.path}" for dialect in DIALECTS for route in dialect.routes}
    declared |= {route.replace(" ", " /models/{served_model}") for route in declared}
    assert {route.replace("HEAD", "GET") for route in routes} == declared
    for route in routes:
        as_client = None if re.search(CLIENT_ROUTES, route.replace("/models/{served_model}", "")) else 403
        expected = [None] * 4 if route.endswith("/health") else [401, 401, as_client, None]
        answers = [fetch(secured.http, tls, re.sub(r"{\w+}", "x", route), token, data=GARBAGE) for token in TOKENS]
        assert [each.status if each.status in (401, 403) else None for each in answers] == expected, route
        assert all(each.status < 500 and "canary" not in each.text for each in answers)
    refused = fetch(secured.http, tls, "POST /v1/completions")
    assert refused.headers["WWW-Authenticate"] == "Bearer" and '"code":"UNAUTHENTICATED"' in refused.text
    assert "needs the admin token" in fetch(secured.http, tls, "GET /workers", CLIENT).text


def test_what_has_no_role_is_closed_even_to_the_admin(secured, tls, monkeypatch):
    rpc = "/rolltap.v1.ChatService/Chat"
    monkeypatch.delitem(RPC_ROLES, rpc)
    assert refusal(secured.router, tls, rpc, ADMIN) == "PERMISSION_DENIED"


def test_a_refusal_does_not_wait_for_the_request(secured, tls):
    refused = threading.Event()
    try:
        silence = iter(refused.wait, True)
        assert refusal(secured.telemetry, tls, "/rolltap.v1.TelemetryService/Write", None, silence) == "UNAUTHENTICATED"
    finally:
        refused.set()


def test_only_the_admin_aborts_everything(secured, tls):
    with Client(secured.router, token=CLIENT, tls=tls) as client, Client(secured.router, token=ADMIN, tls=tls) as admin:
        client.abort(["some-request"])
        with pytest.raises(PermissionDeniedError, match="admin token"):
            client.abort_all()
        admin.abort_all()
    cases = [(CLIENT, {"rid": "a"}), (CLIENT, {"rid": "a", "abort_all": True}), (ADMIN, {"abort_all": True})]
    statuses = [fetch(secured.http, tls, "POST /abort_request", token, json=body).status for token, body in cases]
    assert statuses == [200, 403, 200]


async def test_the_async_client_is_told_why_in_every_shape_of_call(secured, tls):
    async with AsyncClient(secured.router, token=WRONG, tls=tls) as client:
        for _ in range(20):  # the refusal races with the upload
            with pytest.raises(UnauthenticatedError):
                await client.update_weights({"w": np.zeros(1 << 20, np.float32)}, version="1")
            with pytest.raises(UnauthenticatedError):
                await client.generate([[1]])
            with pytest.raises(UnauthenticatedError):
                await client.workers()


@pytest.mark.parametrize("access", [Access(token="only\n"), Access(admin_token="only")])
def test_a_single_token_has_both_roles_and_is_always_needed(access):
    assert access.calling.token == "only"
    for role in (Role.CLIENT, Role.ADMIN):
        access.require(role, "bearer only", "it")
        for header in (None, "", "Bearer", "Bearer ", "only", "Basic only", "Bearer onl", "Bearer only1", "Bearer é"):
            with pytest.raises(UnauthenticatedError):
                access.require(role, header, "it")


def test_a_secured_front_answers_to_its_name_but_not_to_pages(secured, tls):
    named = {"Host": "router.example"}
    assert fetch(secured.http, tls, "GET /v1/models", CLIENT, named).status == 200
    page = fetch(secured.http, tls, "GET /v1/models", CLIENT, named | {"Origin": "https://router.example"})
    assert page.status == 403 and "FOREIGN_ORIGIN" in page.text
