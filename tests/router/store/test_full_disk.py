"""A router whose --data-dir is a small tmpfs."""

import itertools

import pytest

from rolltap.client import Client, TelemetryClient, UnavailableError
from tests.support.disks import Disk
from tests.support.templates import template_path

pytestmark = pytest.mark.slow

QUESTION = [{"role": "user", "content": "Why?"}]
# A turn's arrays fit in SQLite with the first, and go to files with the second.
INLINE, FILES = ({"max_tokens": tokens, "top_logprobs": 128} for tokens in (400, 2000))


@pytest.fixture
def disk(stack, tmp_path):
    return Disk(stack, tmp_path / "disk", 48)


@pytest.fixture
def start(stack, canned, disk):
    worker = canned()

    def start(*flags):
        child = disk.start("router", *flags, "--worker", worker.url, "--chat-template", template_path("qwen3"))
        return child, stack.enter_context(Client(child.wait_until_ready(), retry_seconds=0))

    return start


def new_session(client, options, n=1):
    session = client.create_session()
    session.chat(QUESTION, n=n, **options)
    return session.id


def until_refused(client, options):
    made = []
    with pytest.raises(UnavailableError, match=r"full|No space") as refusal:
        for _ in itertools.count():
            made.append(new_session(client, options))
    assert refusal.value.reason == "STORE_UNAVAILABLE"
    return made


def test_a_router_digs_itself_out(disk, start, telemetry):
    router, client = start()
    # The first is larger than the reserve, and so would be a deletion that overwrote it.
    large = client.create_session()
    for _ in range(12):
        large.chat(QUESTION, n=4, **INLINE)
    sessions = until_refused(client, INLINE)

    for restart in (False, True):
        if restart:  # after a clean stop, SQLite must also make its log again
            router.stop()
            disk.fill()
            _, client = start("--telemetry", telemetry, "--record-all")
        for _ in range(30):
            disk.fill()
            client.pause()
            client.resume()
        disk.fill()
        assert len(client.session(sessions[-1]).samples()[0].top_logprobs) > 400
        client.session(sessions.pop()).delete()

    disk.fill()
    with TelemetryClient(telemetry) as store:
        store.request(client.generate([[1]])[0].request_id)
    client.session(large.id).delete()
    for _ in range(20):
        new_session(client, {"max_tokens": 100, "top_logprobs": 128})


def test_deleting_files_makes_room_beside_valkey(disk, start, own_valkey_url):
    _, client = start("--store", own_valkey_url)
    sessions = until_refused(client, FILES)
    disk.fill()
    for session_id in sessions[:2]:
        client.session(session_id).delete()
    assert until_refused(client, FILES)
