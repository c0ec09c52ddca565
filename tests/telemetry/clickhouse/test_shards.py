"""Two replicas of the service that write straight to two real shards, of weights 1 and 2."""

import uuid
from contextlib import ExitStack, closing

import pytest

from rolltap._wire.rows import Rows
from rolltap._wire.sender import Sender
from rolltap.client import UnavailableError
from rolltap.serving.process.startup import StartupError
from rolltap.telemetry.clickhouse import shards
from rolltap.telemetry.clickhouse.remote import open_server
from rolltap.telemetry.clickhouse.store import Store
from rolltap.telemetry.config import ServerConfig
from tests.support.clickhouse import front_of
from tests.support.clickhouse_servers import CLUSTER, cluster, started_again
from tests.telemetry.clickhouse.harness import service
from tests.telemetry.messages import HOOK, TIME, assert_same_bits, batch, record, values

pytestmark = pytest.mark.clickhouse

DATABASE = "direct"


@pytest.fixture(scope="module")
def stack():
    with ExitStack() as opened:
        yield opened


@pytest.fixture(scope="module")
def nodes(stack, tmp_path_factory):
    running = stack.enter_context(cluster(tmp_path_factory.mktemp("shards"), shards=2, replicas=1, weights=[1, 2]))
    return [node for [node] in running]


@pytest.fixture(scope="module")
def session_fronts(stack, nodes):
    """One for --clickhouse, and then one for each shard."""
    return [stack.enter_context(front_of([node], CLUSTER)) for node in (nodes[0], *nodes)]


@pytest.fixture(scope="module")
def replicas(stack, session_fronts):
    return [stack.enter_context(service(settings(*session_fronts))) for _ in range(2)]


@pytest.fixture
def fronts(session_fronts, replicas, monkeypatch):
    """Each front's `inserts` lists the inserts of activations that passed it."""
    monkeypatch.setattr(shards, "SHUN_SECONDS", 0)
    for front in session_fronts:
        front.inserts = []
        front.refuse = lambda text, seen=front.inserts: seen.append(text) if "INTO activations" in text else None
    return session_fronts


def settings(entry, *of_shards):
    return entry.config(DATABASE, shards=tuple(f"127.0.0.1:{front.server_port}" for front in of_shards))


def new_requests(count=40):
    spellings = ("{}", "it's \\ {}", "é\0\n{}")
    return {spellings[seed % 3].format(uuid.uuid4().hex): values(3, 4, seed=seed) for seed in range(count)}


def write(replica, requests):
    replica.write(*map(batch, requests, requests.values()), records=[record(name, 3) for name in requests])


def held(nodes, requests, hook=HOOK):
    """The requests that each node's own table has."""
    found = []
    for node in nodes:
        with closing(node.client(DATABASE)) as sql:
            rows = sql.query("SELECT request_id FROM activations_local WHERE hook = {h:String}", {"h": hook})
            found.append({name for (name,) in rows.result_rows} & set(requests))
    return found


def assert_placed_as_by_the_distributed_table(nodes, requests):
    with closing(nodes[0].client(DATABASE, settings={"distributed_foreground_insert": 1})) as sql:
        sql.insert("activations", [(name, "twin") for name in requests], ["request_id", "hook"])
    expected = held(nodes, requests, "twin")
    assert all(expected)
    assert held(nodes, requests) == expected


def assert_read(replica, requests):
    query = "SELECT request_id, vector FROM vectors WHERE request_id IN {ids:Array(String)} ORDER BY 1, position"
    found = replica.sql(query, {"ids": list(requests)}).rows
    assert found == [(name, row) for name in sorted(requests) for row in requests[name].tolist()]
    for name in list(requests)[:4]:
        assert_same_bits(replica.read(name, HOOK, 0), requests[name])


def test_rows_go_straight_to_the_shard_that_the_distributed_table_chooses(nodes, fronts, replicas):
    requests = new_requests()
    for replica in replicas:  # the second write is a resend
        write(replica, requests)
    assert [len(front.inserts) for front in fronts] == [0, 2, 2]
    assert_placed_as_by_the_distributed_table(nodes, requests)
    assert_read(replicas[0], requests)


def test_a_sender_spreads_over_the_replicas(nodes, fronts, replicas, monkeypatch):
    stores, insert, requests = set(), Store.insert_activations, {}
    monkeypatch.setattr(Store, "insert_activations", lambda store, rows: stores.add(store) or insert(store, rows))
    # gRPC makes the same list of addresses from this as from a DNS name.
    with closing(Sender(f"ipv4:{replicas[0].address},{replicas[1].address}")) as sender:
        while len(stores) < 2 and len(requests) < 400:  # gRPC takes turns only over the connections that are up
            requests |= (new := new_requests(20))
            for name, rows in new.items():
                sender.send_rows(Rows("m", name, 0, TIME, 0, {(HOOK, 0): [rows]}))
                sender.send_record(record(name, 3))
            sender.flush(120)
    assert len(stores) == 2
    assert_placed_as_by_the_distributed_table(nodes, requests)
    assert_read(replicas[1], requests)


@pytest.mark.parametrize("fault", ["down", "moved"])
def test_rows_that_a_shards_address_cannot_take_go_through_the_distributed_table(
    nodes, fronts, replicas, monkeypatch, fault
):
    if fault == "down":
        monkeypatch.setattr(fronts[2], "down", True)
    else:
        monkeypatch.setattr(fronts[2], "turns", fronts[1].turns)
    write(replicas[0], requests := new_requests())
    assert [len(front.inserts) for front in fronts[:2]] == [1, 1]
    assert_placed_as_by_the_distributed_table(nodes, requests)
    assert_read(replicas[1], requests)


def test_nothing_is_acknowledged_or_misplaced_while_a_shard_is_down(stack, nodes, fronts, replicas):
    write(replicas[0], before := new_requests())
    kept, lost = (min(names) for names in held(nodes, before))
    nodes[1].process.kill()
    nodes[1].process.wait()
    with closing(Sender(replicas[0].address)) as sender:
        try:
            for name, rows in (during := new_requests()).items():
                sender.send_rows(Rows("m", name, 0, TIME, 0, {(HOOK, 0): [rows]}))
                sender.send_record(record(name, 3))
            with pytest.raises(UnavailableError):
                write(replicas[1], during)
            with pytest.raises(UnavailableError):
                replicas[1].read(lost, HOOK, 0)
            assert_same_bits(replicas[1].read(kept, HOOK, 0), before[kept])
            assert sender.unacknowledged_bytes
        finally:
            stack.enter_context(started_again(nodes[1]))
        sender.flush(240)
    assert_placed_as_by_the_distributed_table(nodes, before | during)
    assert_read(replicas[1], before | during)


def test_a_start_checks_the_addresses(fronts, monkeypatch):
    entry, first, second = fronts
    for config, problem in (
        (settings(entry, second, first), "address 1 of --clickhouse-shards is not a node of shard 1"),
        (settings(entry, first), "has 2 shards, and --clickhouse-shards names 1"),
        (entry.config(DATABASE, shards=("host",)), "must be HOST:PORT"),
        (ServerConfig(entry.url(), shards=("127.0.0.1:1",)), "needs --cluster"),
    ):
        with pytest.raises(StartupError, match=problem), open_server(config):
            pass
    monkeypatch.setattr(second, "down", True)
    with service(settings(*fronts)) as started:
        write(started, requests := new_requests())
        assert_read(started, requests)
