import socket

import pytest

from tests.agents.guard import STRAYED
from tests.agents.launch import run_agents


def test_an_agent_that_calls_another_address_is_ended_before_it_connects(client, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as other:
        port = other.getsockname()[1]
        result = run_agents(client.url, "anthropic_sdk", {"prose": f"http://127.0.0.1:{port}"}, tmp_path)
        assert result.returncode == STRAYED
        assert str(port) in result.stderr
        other.setblocking(False)
        with pytest.raises(BlockingIOError):
            other.accept()
