"""Real faults and real files, with the service as a process."""

import itertools
import os
import resource
import signal
import subprocess
import sys
import time
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

import clickhouse_connect
import numpy as np
import pytest

from rolltap.client import NotFoundError, UnavailableError
from tests.support.clickhouse import PASSWORD, USER
from tests.support.disks import Disk
from tests.support.services import eventually, one_line_error, process, run_command
from tests.telemetry.clickhouse.harness import Replica
from tests.telemetry.messages import HOOK, assert_same_bits, batch, record, segment, values

pytestmark = pytest.mark.slow

MIGRATE = """
import os, pathlib, sys
from rolltap.telemetry.clickhouse import embedded
from rolltap.telemetry.tables import ddl, schema

class Kill:
    def statements(self, _):
        return os.kill(os.getpid(), 9) if sys.argv[2] == "kill" else []

added = [ddl.Column("activations", f"{name} UInt8 DEFAULT 7") for name in "ab"]
schema.MIGRATIONS += ((added[0], Kill(), added[1]),)
with embedded.open_embedded(pathlib.Path(sys.argv[1])):
    pass
"""


def write(replica, name, rows):
    replica.write(batch(name, rows), records=[record(name, len(rows))])


needs_linux = pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="needs Linux")


@contextmanager
def files_of_at_most(size, child):
    usual = resource.prlimit(child.process.pid, resource.RLIMIT_FSIZE)
    resource.prlimit(child.process.pid, resource.RLIMIT_FSIZE, (size, usual[1]))
    yield
    resource.prlimit(child.process.pid, resource.RLIMIT_FSIZE, usual)


def read_when_available(replica, name):
    def read():
        with suppress(UnavailableError):
            return [replica.read(name, HOOK, 0)]

    return eventually(read)[0]


@needs_linux
def test_a_disk_that_takes_no_more_is_retryable(tmp_path):
    rows = values(64, 1024)
    with process("telemetry", "--data-dir", tmp_path) as child, Replica(child.address) as replica:
        write(replica, "before", rows)
        with files_of_at_most(100, child):
            # The first fails in its temp file. The second is so small that only the engine's own files are cut short.
            for call in (lambda: write(replica, "during", rows), lambda: replica.write(drops=[segment("d", 0, 1)])):
                with pytest.raises(UnavailableError, match=r"File too large|is the disk full") as failure:
                    call()
                assert (failure.value.reason, failure.value.retry_after) == ("STORE_UNAVAILABLE", 1)
            assert_same_bits(replica.read("before", HOOK, 0), rows)
        write(replica, "during", rows)
        replica.write(records=[record("d", 1)], drops=[segment("d", 0, 1)])
        with pytest.raises(NotFoundError, match="dropped"):
            replica.read("d", HOOK, 0)
        child.process.kill()
    with process("telemetry", "--data-dir", tmp_path) as child, Replica(child.address) as replica:
        for name in ("before", "during"):
            assert_same_bits(replica.read(name, HOOK, 0), rows)


@needs_linux
@pytest.mark.parametrize("killed", [False, True])
def test_a_merge_that_is_cut_short_loses_nothing(tmp_path, killed):
    stored = {}

    def check(replica):
        for name, rows in stored.items():
            assert_same_bits(read_when_available(replica, name), rows)

    with process("telemetry", "--data-dir", tmp_path) as child, Replica(child.address) as replica:
        # Each insert fits, so only a merge can fail.
        with files_of_at_most(400_000, child), pytest.raises(UnavailableError, match="is the disk full"):
            for index in range(300):
                write(replica, f"r{index}", rows := values(64, 1024, seed=index))
                stored[f"r{index}"] = rows
        if killed:
            child.process.kill()
        else:
            check(replica)
    with process("telemetry", "--data-dir", tmp_path) as child, Replica(child.address) as replica:
        check(replica)


@needs_linux
def test_a_deletion_that_is_cut_short_harms_no_other_request(tmp_path):
    gone, kept = np.split(values(128, 1024), 2)
    with process("telemetry", "--data-dir", tmp_path) as child, Replica(child.address) as replica:
        replica.write(batch("gone", gone), batch("kept", kept), records=[record("gone", 64), record("kept", 64)])
        # The first cuts the deletion's note short, and the second the part that is written without its rows.
        for size in (60, 100_000):
            with files_of_at_most(size, child), pytest.raises(UnavailableError):
                replica.delete(["gone"])
        assert_same_bits(read_when_available(replica, "kept"), kept)
        with pytest.raises(NotFoundError, match="deleted"):
            read_when_available(replica, "gone")
    # As a file size limit leaves it, if the statement is long.
    (next(tmp_path.rglob("format_version.txt")).parent / "mutation_99.txt").write_text("format version: 1\ncreate")
    with process("telemetry", "--data-dir", tmp_path) as child, Replica(child.address) as replica:
        assert_same_bits(replica.read("kept", HOOK, 0), kept)
        write(replica, "after", gone)
        assert replica.delete(["kept"]) == 1


@pytest.mark.parametrize("recent", [True, False])
def test_a_start_removes_a_part_that_a_kill_left_short_and_keeps_one_damaged_earlier(tmp_path, recent):
    with process("telemetry", "--data-dir", tmp_path) as child, Replica(child.address) as replica:
        write(replica, "r", values(64, 1024))
        child.process.kill()
    [data] = (path for path in tmp_path.rglob("data.bin") if path.stat().st_size > 200_000)
    os.truncate(data, 100_000)
    if not recent:
        for path in data.parent.iterdir():
            os.utime(path, (1, 1))
    with process("telemetry", "--data-dir", tmp_path):
        assert bool(list(tmp_path.rglob("detached/*/data.bin"))) != recent


def test_writes_leave_room_on_the_disk_to_delete_and_then_go_on(tmp_path):
    def written(name):
        with suppress(UnavailableError):
            return write(replica, name, rows) or True

    rows, names = values(1024, 1024), []
    with ExitStack() as stack:
        child = Disk(stack, tmp_path / "disk", 128).start("telemetry")
        replica = stack.enter_context(Replica(child.wait_until_ready()))
        with pytest.raises(UnavailableError, match=r"keeps .* free, so that deletions can run"):
            for name in map(str, itertools.count()):
                write(replica, name, rows)
                names.append(name)
        assert replica.delete(names[1:]) == len(names) - 1 > 2
        eventually(lambda: written("later") or time.sleep(0.5))
        for name in (names[0], "later"):
            assert_same_bits(read_when_available(replica, name), rows)


def test_deleted_values_leave_the_disk(tmp_path):
    def on_disk(rows):
        try:
            opened = Path(f"/proc/{child.process.pid}/fd").glob("*")  # some have no name
            paths = [*tmp_path.rglob("*"), *(path for path in opened if path.resolve().is_relative_to(tmp_path))]
            return any(rows.tobytes() in path.read_bytes() for path in paths if path.is_file())
        except FileNotFoundError:
            return on_disk(rows)

    gone, kept = np.split(values(8, 64), 2)
    with process("telemetry", "--data-dir", tmp_path, "--sweep-seconds", 1) as child, Replica(child.address) as replica:
        replica.write(batch("gone", gone), batch("kept", kept), records=[record("gone", 4), record("kept", 4)])
        assert on_disk(gone)
        assert replica.delete(["gone"]) == 1
        eventually(lambda: not on_disk(gone))
        assert_same_bits(replica.read("kept", HOOK, 0), kept)


def test_a_kill_between_two_steps_of_a_migration(tmp_path):
    with process("telemetry", "--data-dir", tmp_path) as child, Replica(child.address) as replica:
        write(replica, "r", values(3, 4))
    folder = tmp_path / "telemetry"
    for fate, status in (("kill", -signal.SIGKILL), ("live", 0)):
        assert subprocess.run([sys.executable, "-c", MIGRATE, folder, fate]).returncode == status
    assert "upgrade rolltap" in one_line_error(run_command("telemetry", "--port", 0, "--data-dir", tmp_path))
    with closing(clickhouse_connect.get_client(interface="chdb", path=str(folder / "clickhouse"))) as sql:
        stored = sql.query("SELECT a, b, payload FROM rolltap.activations", column_formats={"payload": "bytes"})
        assert stored.result_rows == [(7, 7, values(3, 4).tobytes())]


def test_the_flags_reach_the_server(server, database, tmp_path, monkeypatch):
    url = f"http://127.0.0.1:{server.server_port}/{database}"
    assert "give --clickhouse" in one_line_error(run_command("telemetry", "--port", 0, "--cluster", "main"))
    assert "was refused" in one_line_error(run_command("telemetry", "--port", 0, "--clickhouse", url))
    ports = ("--port", 0, "--telemetry-port", 0, "--http-port", 0)
    assert "was refused" in run_command("up", "--model", tmp_path, *ports, "--clickhouse", url).stderr
    monkeypatch.setenv("ROLLTAP_CLICKHOUSE_USER", USER)
    monkeypatch.setenv("ROLLTAP_CLICKHOUSE_PASSWORD", PASSWORD)
    with process("telemetry", "--clickhouse", url, "--data-dir", tmp_path) as child, Replica(child.address) as replica:
        write(replica, "r", values(3, 4))
        assert_same_bits(replica.read("r", HOOK, 0), values(3, 4))
    assert not list(tmp_path.iterdir())
