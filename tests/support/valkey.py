"""A real Valkey or Redis server, with the settings of docs/operate/storage.md."""

import os
import shutil
import socket
import subprocess
from contextlib import contextmanager
from pathlib import Path

import pytest
import redis

from tests.support.services import eventually

_INSTALLED_BY_CI = Path(__file__).parents[2] / "build/store/bin"
_PERSISTENCE = ("--appendonly", "yes", "--appendfsync", "always", "--maxmemory-policy", "noeviction")


@contextmanager
def valkey(folder, *settings, port=None):
    """Yields the server's URL, and ends it with kill -9. Use the same folder and port to restart it."""
    port = port or free_port()
    folder.mkdir(exist_ok=True)
    log = folder / "server.log"
    command = [_program(), "--bind", "127.0.0.1", "--port", port, "--dir", folder, "--logfile", log, "--save", ""]
    with subprocess.Popen([str(each) for each in (*command, *_PERSISTENCE, *settings)]) as server:
        try:
            eventually(lambda: server.poll() is not None or _answers(port))
            assert server.poll() is None, log.read_text()
            yield f"redis://127.0.0.1:{port}"
        finally:
            server.kill()


def emptied(url):
    """Forgets everything in the URL's database, so that it takes a new data folder. Returns the URL."""
    with redis.Redis.from_url(url) as client:
        client.flushdb()
    return url


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def _program():
    for path in (None, _INSTALLED_BY_CI):
        if program := shutil.which("valkey-server", path=path) or shutil.which("redis-server", path=path):
            return program
    give_up = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
    give_up("needs valkey-server or redis-server on PATH; .ci/run installs one")


def _answers(port):
    try:
        with socket.create_connection(("127.0.0.1", port)) as connection:
            connection.sendall(b"PING\r\n")
            return connection.recv(100).startswith((b"+PONG", b"-NOAUTH"))
    except OSError:
        return False
