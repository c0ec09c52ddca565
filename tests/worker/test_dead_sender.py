from contextlib import suppress

import pytest

from rolltap._wire.sender import Sender
from rolltap.client import Capture, Client, RolltapError
from rolltap.worker import app
from rolltap.worker.config import WorkerConfig
from tests.support.canned import router
from tests.support.services import until_it_fails


def test_a_dead_telemetry_sender_stops_the_worker(tiny_llama, telemetry, monkeypatch):
    monkeypatch.setattr(app, "_FLUSH_SECONDS", 0)
    with until_it_fails(app.serve(WorkerConfig(tiny_llama, port=0, device="cpu", telemetry=telemetry))) as running:
        server, ended = running
        send_rows = Sender.send_rows

        def kill_thread(sender, rows):
            sender._settle = lambda *_: 1 / 0
            send_rows(sender, rows)

        monkeypatch.setattr(Sender, "send_rows", kill_thread)
        with (
            router(f"grpc://{server.address}", telemetry=telemetry, max_attempts=1) as address,
            Client(address, retry_seconds=0) as client,
            suppress(RolltapError),  # the rollout may end before or after the thread dies
        ):
            client.generate([[5, 6, 7]], max_tokens=2, capture=Capture(["resid_post"], [1]))
        with pytest.raises(RolltapError, match="telemetry sender failed with ZeroDivisionError"):
            ended.result()
