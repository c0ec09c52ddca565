"""Every refusal has its route's own error shape, and a new dialect needs nothing but its list of routes."""

import json
import re
from contextlib import closing
from dataclasses import replace
from http import HTTPStatus
from http.client import HTTPConnection

import pytest
from aiohttp import web

from rolltap._wire.errors import invalid
from rolltap.router.fronts.http import server
from rolltap.router.fronts.http.anthropic.errors import anthropic_error
from rolltap.router.fronts.http.dialect import Dialect, Route
from rolltap.router.fronts.http.errors import plain_error, sglang_error, vllm_error
from rolltap.router.fronts.http.sglang.weights import failure_body
from rolltap.serving.auth.access import Access, Role
from tests.support.canned import CannedWorker, router
from tests.support.services import in_process

ACCESS = Access("client", "admin")
CLIENT, ADMIN = {"Authorization": "Bearer client"}, {"Authorization": "Bearer admin"}
ROUTES = [(route.method, route.path) for dialect in server.DIALECTS for route in dialect.routes]
SHAPES = {route.path: route.error_shape for dialect in server.DIALECTS for route in dialect.routes}
VLLM_TYPES = {status: HTTPStatus(status).phrase for status in (401, 403, 405, 413)} | {404: "NotFoundError"}
ANTHROPIC_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
}
WITHOUT_BODY = ("/add_worker", "/remove_worker")


async def echo(http):
    if http.match_info["word"] == "bad":
        raise invalid("word", "it is bad")
    if http.match_info["word"] == "bug":
        raise KeyError("secret")
    return web.json_response(http.match_info["word"])


def toy_error(failure, status):
    return {"toy": [failure.reason, status]}


ECHO = Route("GET", "/toy/{word}", Role.CLIENT, echo, toy_error)
TOY = Dialect("toy", [ECHO, replace(ECHO, method="DELETE", role=Role.ADMIN)], lambda headers: headers.get("X-Key"))


@pytest.fixture(scope="module")
def send(tiny_llama):
    """Sends a request without a body to a router that has tokens, the toy dialect and a route of no dialect's."""
    mount = server.mount

    def mount_more(app, dialects):
        app.router.add_get("/stray/{word}", echo)
        return mount(app, [*dialects, TOY])

    def send(method, path, headers):
        with closing(HTTPConnection(address.http)) as connection:
            connection.request(method, re.sub(r"{\w+}", "x", path), headers=headers)
            reply = connection.getresponse()
            return reply.status, json.loads(reply.read()), reply.headers

    with pytest.MonkeyPatch.context() as patch, in_process(CannedWorker(tiny_llama).listening()) as worker:
        patch.setattr(server, "mount", mount_more)
        with router(worker, http_port=0, access=ACCESS) as address:
            patch.undo()
            yield send


def message_in(reply, path, status, reason):
    """Checks the reply against the shape that the clients of `path` expect, and returns its message."""
    got_status, body, _ = reply
    if SHAPES.get(path) is failure_body:
        assert (got_status, list(body), body["success"]) == (status, ["success", "message"], False)
        return body["message"]
    if SHAPES.get(path) is anthropic_error:
        assert body.pop("type") == "error"
    assert (got_status, list(body)) == (status, ["error"])
    if SHAPES.get(path) is plain_error:
        assert isinstance(body["error"], str)
        return body["error"]
    rest = {
        anthropic_error: {"type": ANTHROPIC_TYPES.get(status, "invalid_request_error"), "param": None, "code": reason},
        sglang_error: {"code": status},
        vllm_error: {"type": VLLM_TYPES.get(status), "param": None, "code": status},
    }.get(SHAPES.get(path), {"param": None, "code": reason})
    message = body["error"].pop("message")
    assert body["error"] == {"type": "invalid_request_error", **rest}
    return message


@pytest.mark.parametrize(("method", "path"), ROUTES)
def test_each_refusal_has_the_shape_of_its_route(send, method, path):
    def refusal(status, reason, headers, method=method):
        return message_in(send(method, path, headers), path, status, reason)

    assert "web pages" in refusal(403, "FOREIGN_ORIGIN", ADMIN | {"Origin": "null"})
    assert "no route PATCH" in refusal(405, "NOT_FOUND", ADMIN, "PATCH")
    assert method in send("PATCH", path, ADMIN)[2]["Allow"].split(",")
    if "/v1/models" not in path:  # there, the rest of the path is a model's name
        assert "no route" in message_in(send(method, f"{path}/no/such/route", ADMIN), path, 404, "NOT_FOUND")
    if path != "/health":
        assert "needs a token" in refusal(401, "UNAUTHENTICATED", {})
        assert "not one of" in refusal(401, "UNAUTHENTICATED", {"Authorization": "Bearer wrong"})
    if "worker" in path:
        assert "admin token" in refusal(403, "PERMISSION_DENIED", CLIENT)
    if method == "POST" and path not in WITHOUT_BODY:
        assert "over 64 MiB" in refusal(413, "TOO_LARGE", ADMIN | {"Content-Length": "70000000"})


@pytest.mark.parametrize("path", ["/", "/v2/nothing", "/v1/nothing"])
def test_a_path_that_resembles_no_route_has_openais_shape(send, path):
    assert message_in(send("GET", path, {}), path, 404, "NOT_FOUND") == f"there is no route GET {path}"


@pytest.mark.parametrize(
    ("method", "path", "headers", "status", "body"),
    [
        ("GET", "/toy/hi", {"X-Key": "client"}, 200, "hi"),
        ("DELETE", "/toy/hi", {"X-Key": "admin"}, 200, "hi"),
        ("GET", "/toy/hi", ADMIN, 401, {"toy": ["UNAUTHENTICATED", 401]}),
        ("DELETE", "/toy/hi", {"X-Key": "client"}, 403, {"toy": ["PERMISSION_DENIED", 403]}),
        ("GET", "/toy/bad", {"X-Key": "client"}, 400, {"toy": ["INVALID_FIELD", 400]}),
        ("GET", "/toy/bug", {"X-Key": "client"}, 500, {"toy": ["INTERNAL", 500]}),
        ("POST", "/toy/hi", {}, 405, {"toy": ["NOT_FOUND", 405]}),
    ],
)
def test_a_new_dialect_gets_its_own_token_header_roles_and_shape(send, method, path, headers, status, body):
    assert send(method, path, headers)[:2] == (status, body)


def test_a_dialects_token_header_opens_no_other_dialect(send):
    assert [send("GET", "/v1/models", headers)[0] for headers in ({"X-Key": "admin"}, CLIENT)] == [401, 200]


def test_a_route_of_no_dialect_is_closed_even_to_the_admin(send):
    assert "no dialect" in message_in(send("GET", "/stray/hi", ADMIN), "/stray", 403, "PERMISSION_DENIED")


@pytest.mark.parametrize(
    ("dialect", "problem"),
    [
        (Dialect("vLLM", [replace(ECHO, path="/v1/completions")]), "two owners: the dialects OpenAI and vLLM"),
        (Dialect("toy", [replace(ECHO, path="/sessions/{id}", method="PUT")]), "two owners: the dialects Miles and"),
        (Dialect("toy", [ECHO, ECHO]), "GET /toy/{word} clashes"),
        (Dialect("toy", [ECHO, replace(ECHO, method="PUT", path="/toy/{other}")]), "PUT /toy/{other} clashes"),
    ],
)
def test_a_path_has_one_owner(dialect, problem):
    with pytest.raises(ValueError, match=problem):
        server.mount(web.Application(), [*server.DIALECTS, dialect])
