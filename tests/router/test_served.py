"""The served model's name, in requests and in stored sessions."""

import sqlite3
from contextlib import closing

import httpx2
import pytest

from rolltap.client import ConflictError, NotFoundError
from rolltap.v1.session_store_pb2 import StoredSession
from tests.router.sessions.script import continues, converse, user
from tests.support.templates import template_path


@pytest.fixture
def start(canned, connect, tmp_path):
    worker = canned()
    worker.script = lambda *_: [2]
    return lambda: connect(worker, chat_template=template_path("qwen3"), data_dir=tmp_path, http_port=0)


def edit_header(data_dir, edit):
    """Returns the only session's header as it was before the edit."""
    with closing(sqlite3.connect(data_dir / "sessions/sessions.sqlite")) as db, db:
        [[data]] = db.execute("SELECT header FROM sessions")
        edit(header := StoredSession.FromString(data))
        db.execute("UPDATE sessions SET header = ?", [header.SerializeToString()])
    return StoredSession.FromString(data)


def test_a_router_with_one_model_takes_any_name(start, tiny_llama):
    url = f"http://{start().address.http}/v1/chat/completions"
    for name in ("", tiny_llama, "gpt-4o"):
        assert httpx2.post(url, json={"model": name, "messages": [user("Hi")]}).json()["model"] == tiny_llama


def test_grpc_refuses_an_unknown_name(start, tiny_llama):
    client = start()
    assert client.generate([[4]], model=tiny_llama)[0].token_ids.tolist() == [2]
    for call, arguments, options in (
        (client.generate, [[[4]]], {}),
        (client.score, [[[4]], [[5]]], {}),
        (client.chat, [[user("Hi")]], {}),
        (client.update_weights, ["folder"], {"version": "1"}),
        *((call, [], {}) for call in (client.create_session, client.abort_all, client.workers)),
        *((call, [], {}) for call in (client.pause, client.resume, client.flush_cache)),
    ):
        with pytest.raises(NotFoundError, match="no model 'teacher'"):
            call(*arguments, model="teacher", **options)


def test_a_session_stores_its_models_name_and_continues_without_one(start, tmp_path, tiny_llama):
    session = start().create_session()
    messages, [first] = converse(session, 1)
    assert edit_header(tmp_path, lambda header: header.ClearField("model")).model == tiny_llama
    assert continues(start().session(session.id).chat([*messages, user("More")]), first)


def test_the_refusal_of_another_tokenizers_session_names_its_model(start, tmp_path):
    session = start().create_session()
    edit_header(tmp_path, lambda header: header.MergeFrom(StoredSession(model="teacher", tokenizer_digest=b"other")))
    with pytest.raises(ConflictError, match="a router of 'teacher'"):
        session.chat([user("Hi")])
