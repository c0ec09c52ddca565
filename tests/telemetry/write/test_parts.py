"""What commits leave in ClickHouse and in the page cache."""

import os
import shutil
import time
from pathlib import Path

import pytest

from rolltap.telemetry.clickhouse import page_cache
from rolltap.telemetry.clickhouse.store import Store
from rolltap.telemetry.tables import activations
from rolltap.telemetry.write import commits
from rolltap.v1.telemetry_pb2 import WriteRequest
from tests.support.services import eventually
from tests.telemetry.messages import HOOK, TIME, assert_same_bits, batch, values


@pytest.mark.embedded
def test_a_backlog_of_parts_is_merged_a_hundred_at_a_time(sql):
    """ClickHouse lowers its most parts in a merge as they pile up, and must not go below the table's least."""
    sql.command("CREATE TABLE piled AS activations")
    sql.command("ALTER TABLE piled MODIFY SETTING fsync_after_insert = 0, fsync_part_directory = 0")
    sql.command("SYSTEM STOP MERGES piled")
    one_each = "max_block_size = 1, min_insert_block_size_rows = 1, min_insert_block_size_bytes = 1"
    sql.command(f"INSERT INTO piled (layer) SELECT number FROM (SELECT * FROM numbers(130)) SETTINGS {one_each}")
    sql.command("SYSTEM START MERGES piled")
    assert eventually(lambda: sql.command("SELECT max(rows) - 1 FROM system.parts WHERE table = 'piled'")) > 98
    sql.command("DROP TABLE piled")


@pytest.mark.one_server
def test_rows_are_sent_in_the_tables_order(sql, name):
    parts = [(f"{name}{end}", layer, start) for end in ("é", "Z", "", "a") for layer in (10, 2) for start in (256, 3)]
    rows = [
        row
        for each, layer, start in parts
        for row in activations.encode(batch(each, values(1, 1), start, layer=layer), "", {})
    ]
    sql.command("CREATE TABLE as_sent AS activations ENGINE = Memory")
    sql.raw_insert("as_sent", activations.COLUMNS, b"".join(activations.pieces(rows)), fmt="RowBinary")
    query = "SELECT request_id, layer, token_start FROM as_sent"
    assert sql.query(query).result_rows == sql.query(f"{query} ORDER BY ALL").result_rows != parts
    sql.command("DROP TABLE as_sent")


def test_a_routers_writes_wait_for_each_other_and_any_other_write_ends_the_wait(stub, write, store, name, monkeypatch):
    groups, insert = [], Store.insert_activations
    monkeypatch.setattr(Store, "insert_activations", lambda self, rows: groups.append(len(rows)) or insert(self, rows))
    monkeypatch.setattr(commits, "_BURST_SECONDS", 3600)
    queued, enqueue = [], commits.Committer._enqueue
    monkeypatch.setattr(commits.Committer, "_enqueue", lambda *given: queued.append(True) or enqueue(*given))
    calls = []
    for start in range(3):
        routed = batch(name, values(3, 4)[start : start + 1], start)
        routed.segments[0].origin.call_time.CopyFrom(TIME)
        calls.append(stub.Write.future(WriteRequest(batches=[routed])))
        eventually(lambda: len(queued) == len(calls))
        time.sleep(0.02)
    write(batch(f"{name}-direct", values(1, 4)))
    assert [call.exception() for call in calls] == [None] * 3
    assert groups == [4]
    assert_same_bits(store.read(name, HOOK, 0, start=0, end=3), values(3, 4))


@pytest.mark.embedded
@pytest.mark.skipif(not hasattr(os, "posix_fadvise"), reason="the system cannot release cached pages")
def test_only_older_parts_and_a_merges_output_leave_the_page_cache(write, store, sql, name, monkeypatch):
    released, rows = set(), values(256, 1024)
    monkeypatch.setattr(page_cache, "KEPT_BYTES", rows.nbytes * 3 // 2)
    monkeypatch.setattr(page_cache, "STEP_BYTES", rows.nbytes)
    monkeypatch.setattr(
        os, "posix_fadvise", lambda fd, *_: released.add(Path(f"/proc/self/fd/{fd}").resolve().parent.name)
    )
    write(batch(f"{name}old", rows))
    [(part,)] = sql.query("SELECT any(path) FROM system.parts WHERE table = 'activations' AND active").result_rows
    (merging := Path(part).parent / "tmp_merge_planted").mkdir()
    (merging / "data.bin").touch()
    write(batch(f"{name}new", rows))
    shutil.rmtree(merging)
    query = f"SELECT _part FROM activations WHERE request_id LIKE '{name}%' ORDER BY request_id"
    (new,), (old,) = sql.query(query).result_rows
    assert {old, merging.name} <= released
    assert new not in released
    assert_same_bits(store.read(f"{name}old", HOOK, 0, start=0, end=256), rows)
