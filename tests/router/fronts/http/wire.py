"""Plain requests to the routes that generate."""

import json

import numpy as np

ROUTES = {
    "chat": ("/v1/chat/completions", {"messages": [{"role": "user", "content": "Hi"}]}),
    "completions": ("/v1/completions", {"prompt": "Hi"}),
    "responses": ("/v1/responses", {"input": "Hi"}),
    "generate": ("/generate", {"text": "Hi"}),
}


def ask(client, route, session=None, /, **fields):
    path, body = ROUTES[route]
    return client.http.post(f"/sessions/{session.id}{path}" if session else path, json=body | fields)


def bodies_of(response):
    """The one body of a reply, or that of each of its events."""
    assert response.status_code == 200, response.text
    if response.headers["Content-Type"] != "text/event-stream":
        return [response.json()]
    return [json.loads(line[6:]) for line in response.text.split("\n") if line.startswith("data: {")]


def choices_of(client, route, session=None, /, **fields):
    return [choice for body in bodies_of(ask(client, route, session, **fields)) for choice in body["choices"]]


def refusal_of(response):
    """The message of a 400, in any route's shape."""
    assert response.status_code == 400, response.text
    error = response.json()["error"]
    return error if isinstance(error, str) else error["message"]


def prompt_of(submission):
    return np.frombuffer(submission.prompt_token_ids.data, np.int32).tolist()
