"""A real server, alone and as a cluster of one node with its own Keeper."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from datetime import date

import clickhouse_connect
import docker
import pytest
from clickhouse_connect.driver.exceptions import ClickHouseError
from google.protobuf.timestamp_pb2 import Timestamp
from testcontainers.core.container import DockerContainer

from rolltap.serving.process.startup import StartupError
from rolltap.telemetry.clickhouse.remote import open_server
from rolltap.telemetry.config import ServerConfig
from rolltap.telemetry.tables import schema
from rolltap.telemetry.tables.ddl import Column
from rolltap.telemetry.write import sweeps
from tests.support.services import eventually, run
from tests.telemetry.clickhouse.harness import service, stored_ids

pytestmark = pytest.mark.slow

IMAGE = "clickhouse/clickhouse-server:25.8"
CLUSTER = """
<clickhouse>
  <keeper_server>
    <tcp_port>9181</tcp_port>
    <server_id>1</server_id>
    <log_storage_path>/var/lib/clickhouse/coordination/log</log_storage_path>
    <snapshot_storage_path>/var/lib/clickhouse/coordination/snapshots</snapshot_storage_path>
    <raft_configuration><server><id>1</id><hostname>localhost</hostname><port>9234</port></server></raft_configuration>
  </keeper_server>
  <zookeeper><node><host>localhost</host><port>9181</port></node></zookeeper>
  <macros><shard>1</shard><replica>one</replica></macros>
  <remote_servers><main><shard>
    <internal_replication>true</internal_replication>
    <replica><host>localhost</host><port>9000</port><user>test</user><password>test</password></replica>
  </shard></main></remote_servers>
</clickhouse>
"""


@pytest.fixture(scope="module")
def url():
    try:
        docker.from_env().close()
    except docker.errors.DockerException:
        pytest.skip("needs a Docker engine")
    container = DockerContainer(IMAGE).with_envs(CLICKHOUSE_USER="test", CLICKHOUSE_PASSWORD="test")
    container.with_copy_into_container(CLUSTER.encode(), "/etc/clickhouse-server/config.d/cluster.xml")
    with container.with_exposed_ports(8123):
        address = f"http://test:test@{container.get_container_host_ip()}:{container.get_exposed_port(8123)}"

        def keeper_answers():
            with suppress(ClickHouseError), closing(clickhouse_connect.get_client(dsn=address)) as sql:
                return sql.query("SELECT name FROM system.zookeeper WHERE path = '/'").result_rows

        eventually(keeper_answers)
        yield address


@pytest.mark.parametrize("cluster", [None, "main"])
def test_the_life_of_a_database(url, database, cluster, monkeypatch):
    config = ServerConfig(f"{url}/{database}", cluster=cluster)

    def start(config):
        with open_server(config):
            pass

    with ThreadPoolExecutor() as threads:
        list(threads.map(start, [config] * 3))
    with pytest.raises(StartupError, match="was made with"):
        start(ServerConfig(config.url, cluster=None if cluster else "main"))

    with (
        service(config.url, {"cluster": cluster}) as replica,
        closing(clickhouse_connect.get_client(dsn=config.url)) as sql,
    ):
        for _ in range(2):
            replica.write_pair("deleted", "a")
            replica.write_pair("expired", "b", Timestamp(seconds=0))
        assert sql.command("SELECT count() FROM activations FINAL") == 10

        monkeypatch.setattr(schema, "MIGRATIONS", (*schema.MIGRATIONS, (Column("requests", "added UInt8 DEFAULT 7"),)))
        with open_server(config) as store:
            assert sql.command("SELECT sum(added) FROM requests FINAL") == 4 * 7
            assert replica.delete(["deleted"]) == 1
            run(sweeps.expire(store, date(1971, 1, 1)))
            run(sweeps.purge(store, 0))
            assert sql.command("SELECT count() FROM activations FINAL") == 4
            for sharer in "ab":
                replica.assert_shares(sharer)
            assert replica.delete(["a", "b"]) == 2
            run(sweeps.purge(store, 0))
            eventually(lambda: not stored_ids(sql))
