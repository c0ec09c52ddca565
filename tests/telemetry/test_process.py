"""The service as a process: kills, restarts and failures to start."""

import signal
import tempfile
from contextlib import closing

import clickhouse_connect
import pytest

from rolltap._wire.rows import Rows
from rolltap._wire.sender import Sender
from rolltap.client import DeadlineError, TelemetryClient
from rolltap.serving.process.startup import StartupError
from rolltap.telemetry.clickhouse.embedded import open_embedded
from rolltap.telemetry.tables import schema
from rolltap.telemetry.tables.ddl import Column
from tests.support.services import eventually, one_line_error, process, run_command
from tests.telemetry.messages import HOOK, TIME, assert_same_bits, record, values

pytestmark = pytest.mark.embedded


def send(sender, index):
    sender.send_rows(Rows("m", f"r{index}", 0, TIME, 0, {(HOOK, 0): [values(300, 1024, seed=index)]}))
    sender.send_record(record(f"r{index}", 300))


@pytest.mark.slow
def test_nothing_is_lost_or_doubled_across_a_kill(tmp_path, caplog):
    with process("telemetry", "--data-dir", tmp_path) as first:
        sender = Sender(first.address, max_bytes=1 << 20)
        for index in range(4):
            send(sender, index)
        sender.flush(60)  # these are acknowledged, and will not be sent again
        for index in range(4, 20):
            send(sender, index)
        first.process.kill()
        first.process.wait()

    send(sender, 20)
    eventually(lambda: "resending" in caplog.text)
    with pytest.raises(DeadlineError, match=r"has not acknowledged \d+ bytes.*UNAVAILABLE"):
        sender.flush(0.2)
    assert sender.full

    with process("telemetry", "--data-dir", tmp_path, port=first.address.rpartition(":")[2]) as second:
        sender.flush(60)
        assert not sender.full
        sender.close()
        assert caplog.text.count("resending") == 1
        assert {path.name for path in (tmp_path / "telemetry").iterdir()} == {"checked", "clickhouse", "lock"}
        with TelemetryClient(second.address) as store:
            for index in range(21):
                assert_same_bits(store.read(f"r{index}", HOOK, 0), values(300, 1024, seed=index))

        message = one_line_error(run_command("telemetry", "--port", 0, "--data-dir", tmp_path))
        assert "in use by another rolltap: stop it, or choose another --data-dir" in message

        second.process.send_signal(signal.SIGINT)
        assert second.process.wait() == 0

    with closing(connect(tmp_path / "telemetry")) as sql:
        assert sql.query("SELECT count(), sum(shape[1]) FROM activations FINAL").first_row == (21 * 2, 21 * 300)

    late = Sender(first.address)
    send(late, 21)
    late.close(0.05)
    assert "some telemetry was not delivered" in caplog.text


def connect(folder):
    return clickhouse_connect.get_client(interface="chdb", path=str(folder / "clickhouse"), database="rolltap")


@pytest.mark.slow
def test_migrations_run_once_and_a_newer_schema_is_refused(tmp_path, monkeypatch):
    temp_folder, added = tempfile.gettempdir(), len(schema.MIGRATIONS) + 1
    with open_embedded(tmp_path):
        pass
    with monkeypatch.context() as later:
        later.setattr(schema, "MIGRATIONS", (*schema.MIGRATIONS, (Column("requests", "added UInt8"),)))
        for _ in range(2):
            with open_embedded(tmp_path), closing(connect(tmp_path)) as sql:
                versions = sql.query("SELECT version FROM schema_versions ORDER BY 1").result_rows
                assert versions == [(version,) for version in range(1, added + 1)]
    with pytest.raises(StartupError, match=rf"schema version {added}.*upgrade rolltap"), open_embedded(tmp_path):
        pass
    assert tempfile.gettempdir() == temp_folder


@pytest.mark.parametrize(("folder", "problem"), [("file/below", "cannot write to"), ("what?", "--data-dir without a")])
def test_an_unusable_folder_is_refused(tmp_path, folder, problem):
    (tmp_path / "file").touch()
    with pytest.raises(StartupError, match=problem) as failure, open_embedded(tmp_path / folder):
        pass
    assert "--data-dir" in str(failure.value)
    assert "\n" not in str(failure.value)
