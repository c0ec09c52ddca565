"""Three real replicas of one shard behind a load balancer, with --cluster and without it.

Without --cluster the service sees what it sees in ClickHouse Cloud: one address, and tables that replicate themselves.
"""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from rolltap.client import NotFoundError
from rolltap.serving.process.startup import StartupError
from rolltap.telemetry.clickhouse.remote import open_server
from tests.support.clickhouse import front_of
from tests.support.clickhouse_servers import CLUSTER, cluster
from tests.support.services import eventually
from tests.telemetry.clickhouse.harness import service
from tests.telemetry.messages import HOOK, assert_same_bits, batch, record, values

pytestmark = pytest.mark.clickhouse


@pytest.fixture(scope="module")
def nodes(tmp_path_factory):
    with cluster(tmp_path_factory.mktemp("replicas"), shards=1, replicas=3) as [shard]:
        yield shard


def command(node, statement):
    with closing(node.client()) as client:
        return client.command(statement)


def create_replicated(node, database, shard="one"):
    command(node, f"CREATE DATABASE {database} ENGINE = Replicated('/databases/{database}', '{shard}', '{{replica}}')")


@pytest.fixture(scope="module", params=["cluster", "replicated_database"])
def replicated(request, nodes):
    """A service, with the names of the tables that hold its `records` and its `rows`."""
    database, suffix = f"on_{request.param}", "_local" if request.param == "cluster" else ""
    for node in nodes if request.param == "replicated_database" else ():
        create_replicated(node, database)
    with front_of(nodes, CLUSTER if suffix else None) as front, service(front.config(database)) as running:
        running.records, running.rows = (f"{database}.{table}{suffix}" for table in ("requests", "activations"))
        yield running


def count(node, table, name):
    return command(node, f"SELECT count() FROM {table} WHERE request_id = '{name}'")


def test_a_lagging_replica_never_hides_an_acknowledged_write(replicated, nodes, name):
    lagging, rows = nodes[2], values(3, 4)
    replicated.write(batch(f"{name}0", rows), records=[record(f"{name}0", 3)])
    eventually(lambda: count(lagging, replicated.records, f"{name}0"))
    command(lagging, "SYSTEM STOP FETCHES")
    try:
        # A write that happens to go through the lagging replica is on it, so write until one has not.
        for index in range(1, 50):
            replicated.write(batch(missed := f"{name}{index}", rows), records=[record(missed, 3)])
            if not count(lagging, replicated.records, missed):
                break
        assert [count(node, replicated.records, missed) for node in nodes] == [1, 1, 0]
        for _ in range(10):
            assert_same_bits(replicated.read(missed, HOOK, 0), rows)
            assert missed in [each.request_id for each in replicated.requests()]
            assert replicated.sql("SELECT count() FROM tokens WHERE request_id = {id:String}", {"id": missed}).rows == [
                (4,)
            ]
    finally:
        command(lagging, "SYSTEM START FETCHES")


def test_a_deletion_returns_only_when_every_replica_has_made_it(replicated, nodes, name):
    replicated.write(batch(name, values(3, 4)), records=[record(name, 3)])
    lagging = nodes[2]
    eventually(lambda: count(lagging, replicated.records, name))
    command(lagging, f"SYSTEM STOP REPLICATION QUEUES {replicated.records}")
    with ThreadPoolExecutor() as threads:
        deleting = threads.submit(replicated.delete, [name])
        try:
            eventually(lambda: deleting.done() or not count(nodes[0], replicated.records, name))
            assert (count(lagging, replicated.records, name), deleting.done()) == (1, False)
        finally:
            command(lagging, f"SYSTEM START REPLICATION QUEUES {replicated.records}")
        assert deleting.result() == 1
    assert not any(count(node, table, name) for node in nodes for table in (replicated.records, replicated.rows))
    with pytest.raises(NotFoundError, match="was deleted"):
        replicated.read(name, HOOK, 0)


def test_a_replicated_database_of_several_shards_is_refused(nodes):
    database = "sharded"
    for index, node in enumerate(nodes):
        create_replicated(node, database, shard=f"shard{index}")
    with (
        front_of(nodes[-1:]) as front,
        pytest.raises(StartupError, match="only on one shard"),
        open_server(front.config(database)),
    ):
        pass
