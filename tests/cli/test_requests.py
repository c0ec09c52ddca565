"""`rolltap requests`, and the flags that choose requests."""

import json
import uuid
from contextlib import closing
from datetime import UTC, datetime, timedelta

import pytest
from google.protobuf.timestamp_pb2 import Timestamp
from typer.testing import CliRunner

from rolltap._wire.sender import Sender
from rolltap.cli.flags.filters import parse_time
from rolltap.cli.main import app
from rolltap.client import Client, TelemetryClient
from tests.support.services import one_line_error, run_command, up
from tests.telemetry.messages import record

SESSION = uuid.uuid4().hex
MODEL = "[red]m\x1b[2J\n模型"
NEW, OLD = "n" * 200 + SESSION, "old" + SESSION
NOW = datetime.now(UTC).replace(microsecond=0)


@pytest.fixture(scope="module")
def listed(telemetry):
    with closing(Sender(telemetry)) as sender:
        for request_id, hours, version, hook in ((NEW, 1, "v2", "resid_post"), (OLD, 30, "v1", "z")):
            time, spans = Timestamp(seconds=int(NOW.timestamp()) - 3600 * hours), [{"version": version, "end": 1}]
            fields = {"model": MODEL, "session_id": SESSION, "request_time": time, "weight_versions": spans}
            sender.send_record(record(request_id, 3, hook=hook, **fields))

    def run(*flags):
        arguments = ["requests", "--telemetry", telemetry, "--session", SESSION, *flags]
        return CliRunner().invoke(app, arguments, env={"COLUMNS": "40", "ROLLTAP_MODEL": "a worker's"})

    return run


def test_the_table_has_whole_ids_and_no_escapes(listed):
    _, first, second = listed().stdout.splitlines()
    request_id, time, *rest = first.split()
    assert (request_id, datetime.fromisoformat(time)) == (NEW, NOW - timedelta(hours=1))
    assert rest == [SESSION, "0", "3", "1", "-", "v2", r"[red]m\x1b[2J\n模型", "resid_post"]
    assert second.split()[0] == OLD


def test_a_cut_or_empty_table_says_so(listed):
    assert "--limit" in listed("--limit", "1").stderr
    assert not listed("--limit", "2").stderr
    empty = listed("--model", "other")
    assert (empty.exit_code, empty.stdout) == (0, "")
    assert "No requests match" in empty.stderr


def test_json_has_every_field(listed):
    assert json.loads(listed("--json", "--limit", "1").stdout) == {
        "request_id": NEW,
        "model": MODEL,
        "request_time": (NOW - timedelta(hours=1)).isoformat(),
        "session_id": SESSION,
        "turn": 0,
        "parent_request_id": None,
        "prompt_length": 3,
        "output_length": 1,
        "finish_reason": None,
        "scored": False,
        "adapter": None,
        "labels": {},
        "group_id": NEW,
        "scores": {},
        "weight_versions": [{"version": "v2", "start": 0, "end": 1, "update_id": "", "update_order": 0}],
        "series": [{"hook": "resid_post", "layer": 0, "start": 0, "end": 3}],
    }


@pytest.mark.parametrize(
    ("flag", "value", "expected"),
    [
        ("--model", MODEL, [NEW, OLD]),
        ("--since", "2h", [NEW]),
        ("--since", "1d6.9h", [NEW, OLD]),
        ("--until", "1d", [OLD]),
        ("--until", "2020-01-01", []),
        ("--weight-version", "v1", [OLD]),
        ("--hook", "z", [OLD]),
    ],
)
def test_filters(listed, flag, value, expected):
    result = listed("--json", flag, value)
    assert result.exit_code == 0
    assert [json.loads(line)["request_id"] for line in result.stdout.splitlines()] == expected


def test_labels_filter_and_are_shown_with_the_group_and_scores(telemetry):
    run, ids = uuid.uuid4().hex, [uuid.uuid4().hex for _ in range(2)]
    with closing(Sender(telemetry)) as sender:
        for step, request_id in enumerate(ids):
            labels = {"run": run, "step": str(step), "note": "a=b,\x1b[2J"}
            sender.send_record(record(request_id, 3, labels=labels, group_id="g\n"))
    with TelemetryClient(telemetry) as store:
        store.annotate(ids, **{"re\award": [0.25, -1]})

    def listed(*labels, flags=()):
        return CliRunner().invoke(
            app, ["requests", "--telemetry", telemetry, *flags, *(f"--label={x}" for x in labels)]
        )

    heading, row = listed(f"run={run}", "step=1", "note=a=b,\x1b[2J").stdout.splitlines()
    assert heading.split()[-3:] == ["Group", "Scores", "Labels"]
    assert row.split()[-3:] == [r"g\n", r"re\x07ward=-1", rf"note=a=b,\x1b[2J,run={run},step=1"]
    found = json.loads(listed(f"run={run}", "step=0", flags=["--json"]).stdout)
    assert (found["request_id"], found["group_id"], found["scores"]) == (ids[0], "g\n", {"re\award": 0.25})
    for labels, problem in ((["run"], "NAME=VALUE"), (["a=1", "a=2"], "two values"), (["=1"], "a name must")):
        refused = listed(*labels)
        assert refused.exit_code == 2 and problem in refused.stderr


def test_a_time_is_local_unless_it_names_a_zone():
    assert parse_time("2026-03-01T14:30+02:00") == datetime(2026, 3, 1, 12, 30, tzinfo=UTC)
    assert parse_time("2026-03-01").astimezone().timetuple()[:5] == (2026, 3, 1, 0, 0)


@pytest.mark.parametrize("text", ["yesterday", "2", "-2h", "2026-13-01", "9" * 30 + "w", ""])
def test_a_bad_time_is_refused(listed, text):
    result = listed(f"--since={text}")
    assert result.exit_code == 2
    assert "--since" in result.stderr


@pytest.mark.slow
def test_up_records_every_rollout(tiny_llama, tmp_path):
    with up("--model", tiny_llama, "--data-dir", tmp_path, "--record-all") as services:
        with Client(services.router) as client, TelemetryClient(services.telemetry) as store:
            [rollout] = client.generate([[5, 6]], max_tokens=3)
            store.request(rollout.request_id, wait=60)
        assert rollout.request_id in run_command("requests", "--telemetry", services.telemetry).stdout
    assert services.telemetry in one_line_error(run_command("requests", "--telemetry", services.telemetry))
