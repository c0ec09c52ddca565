import pytest

from rolltap._wire.sender import Sender
from rolltap.client import RolltapError
from rolltap.tap import tap
from tests.support.tapping import CAPTURE, PROMPTS, load, padded


def test_a_dead_sender_thread_fails_the_tap(telemetry, tiny_llama, monkeypatch):
    monkeypatch.setattr(Sender, "_settle", lambda *_: 1 / 0)
    model = load(tiny_llama)
    with pytest.raises(RolltapError, match="thread failed with ZeroDivisionError"), tap(model, telemetry, CAPTURE):
        model(**padded(PROMPTS))
