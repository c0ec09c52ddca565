"""What the HTTP front refuses before any route runs, and what it passes on."""

import socket

import pytest

from tests.router.sessions.script import user


def test_health_and_models(client, tiny_llama):
    assert client.http.get("/health").json() == {"status": "ok"}
    assert [model.id for model in client.openai.models.list()] == [tiny_llama]
    assert "no route" in client.http.get("/v2/nothing").json()["error"]["message"]


@pytest.mark.parametrize(
    "headers",
    [
        {"Origin": "https://example.com"},
        {"Origin": "null"},
        {"Origin": "http://127.0.0.1:1"},
        {"Host": "example.com", "Origin": "http://example.com"},
        {"Host": "127.0.0.1.example.com"},
    ],
)
def test_a_web_page_cannot_drive_the_router(client, headers):
    assert client.http.post("/sessions", headers=headers).status_code == 403
    assert not list(client.sessions())


@pytest.mark.parametrize("host", ["localhost:1", "[::1]:1", "127.0.0.1"])
def test_loopbacks_own_names_pass(client, host):
    assert client.http.get("/health", headers={"Host": host, "Origin": f"http://{host}"}).status_code == 200


@pytest.mark.parametrize(
    "body",
    [
        b"{",
        b"[]",
        b'{"temperature": NaN}',
        b"\xff",
        b'{"a": "\\ud800"}',
        b"[" * 10_000_000,
        b'{"a":' + b"[" * 300 + b"]" * 300 + b"}",
    ],
    ids=lambda body: repr(body[:12]),
)
def test_a_body_that_is_no_plain_json_object_gets_400(client, body):
    reply = client.http.post("/v1/chat/completions", content=body)
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, "body")


def test_a_large_body_is_refused_before_it_is_sent(client):
    host, _, port = client.address.http.rpartition(":")
    with socket.create_connection((host, int(port))) as connection:
        connection.sendall(b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: 70000000\r\n\r\n{")
        assert connection.recv(100).startswith(b"HTTP/1.1 413")


def test_an_unknown_field_reaches_an_engine_that_takes_options(serve, canned):
    worker = canned(engine_options=True)
    body = {"messages": [user("Hi")], "x_probe": {"a": 0}, "top_p": None, "user": "u"}
    assert serve(worker).http.post("/v1/chat/completions", json=body).status_code == 200
    assert dict(worker.submissions[0].engine_options) == {"x_probe": '{"a": 0}'}
    assert not worker.submissions[0].sampling.HasField("top_p")
