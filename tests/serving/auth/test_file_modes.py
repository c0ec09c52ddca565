"""Other users of the machine cannot read what the services store."""

import os
import stat

import pytest

from rolltap.client import Client, TelemetryClient
from tests.support.canned import CannedWorker, router
from tests.support.services import in_process, process
from tests.support.templates import template_path


@pytest.fixture(autouse=True)
def usual_umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


def open_to_others(folder):
    return [path for path in (folder, *folder.rglob("*")) if not path.is_symlink() and path.stat().st_mode & 0o077]


def test_what_the_services_store_is_private(tiny_llama, tmp_path):
    data = tmp_path / "data"
    with (
        process("telemetry", "--data-dir", data) as telemetry,
        in_process(CannedWorker(tiny_llama).listening()) as worker,
        router(
            worker, data_dir=data, telemetry=telemetry.address, record_all=True, chat_template=template_path("qwen3")
        ) as address,
        Client(address) as client,
        TelemetryClient(telemetry.address) as store,
    ):
        reply = client.create_session().chat([{"role": "user", "content": "Hi"}], max_tokens=400, top_logprobs=128)
        store.read(reply.rollout.request_id, "top_logprobs", wait=60)
        telemetry.stop()
        assert list(data.glob("telemetry/**/checksums.txt"))
        assert list(data.glob("sessions/parts-*/*/*")) and (data / "sessions/sessions.sqlite-wal").exists()
        assert open_to_others(data) == []


def test_an_open_folder_is_closed_and_the_users_own_files_are_left(tiny_llama, tmp_path):
    project = tmp_path / "project"
    (project / "sessions/old").mkdir(parents=True)
    for path in ("sessions/old/part", "notes.txt"):
        (project / path).touch()
    (project / "sessions/link").symlink_to(project / "notes.txt")
    with router(model=tiny_llama, data_dir=project):
        assert open_to_others(project / "sessions") == []
    assert [stat.S_IMODE(path.stat().st_mode) for path in (project, project / "notes.txt")] == [0o755, 0o644]
