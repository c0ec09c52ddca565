"""Routers of different models that are given one store."""

import shutil
from contextlib import contextmanager
from pathlib import Path

import httpx2
import pytest

from rolltap.client import Client, ConflictError
from rolltap.serving.process.startup import StartupError
from tests.support.canned import router
from tests.support.services import eventually
from tests.support.templates import template_path

HI = [{"role": "user", "content": "Hi"}]


@pytest.fixture(autouse=True)
def short_wait(monkeypatch):
    monkeypatch.setattr("rolltap.router.fleet.ownership.ANSWER_SECONDS", 2, raising=False)


@pytest.fixture
def teacher(tiny_llama, tmp_path):
    """Another model with the same tokenizer."""
    return str(shutil.copytree(tiny_llama, tmp_path / "teacher"))


@pytest.fixture
def start(tmp_path):
    @contextmanager
    def start(*workers, **settings):
        settings |= {"data_dir": tmp_path / "data", "chat_template": template_path("qwen3"), "http_port": 0}
        with router(*workers, **settings) as address, Client(address) as client:
            client.url = f"http://{address.http}"
            yield client

    return start


@pytest.mark.parametrize("store", ["sqlite", "valkey"])
def test_the_second_refuses_to_start_and_changes_nothing(start, canned, teacher, request, store):
    settings = {"store": request.getfixturevalue("own_valkey_url")} if store == "valkey" else {}
    with start(**settings, model=canned().description.model.name) as first:
        first.add_worker(canned().url)
        first.update_weights("/weights", version="step-1")
        for workers, flags in [([canned(teacher)], {"reset_fleet": True}), ([], {"model": teacher})]:
            with pytest.raises(StartupError, match=r"teacher.*--data-dir"), start(*workers, **flags, **settings):
                pass
        with start(canned(), **settings) as replica:
            eventually(lambda: [each.weight_version for each in replica.workers()] == ["step-1"] * 2)


def test_another_model_takes_over_a_store_that_is_not_in_use(start, canned, teacher):
    with start(canned()) as first:
        session_id = first.create_session().id
        first.update_weights("/weights", version="step-1")
        first.pause()
    with start(canned(teacher)) as second:
        assert [each.state for each in second.workers()] == ["serving"]
        assert second.session(session_id).chat(HI).rollout.finish_reason == "length"


def test_a_session_is_bound_to_its_tokenizer(start, canned, teacher):
    spelling = (path := Path(teacher) / "tokenizer.json").read_text()
    path.write_text(spelling.replace('"a":', '"TMP":').replace('"b":', '"a":').replace('"TMP":', '"b":'))
    with start(canned()) as first:
        session = first.create_session()
        reply = session.chat(HI)
    with start(canned(teacher)) as second:
        session = second.session(session.id)
        with pytest.raises(ConflictError, match="another tokenizer") as caught:
            session.chat([*HI, reply.message, *HI])
        assert caught.value.reason == "OTHER_TOKENIZER"
        assert httpx2.post(f"{second.url}/sessions/{session.id}/samples", trust_env=False).status_code == 409
        [sample] = session.samples()
        assert (len(sample.turns), sample.aborted) == (1, False)
