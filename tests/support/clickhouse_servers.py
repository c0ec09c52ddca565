"""Real ClickHouse servers on loopback, without Docker. The programs come from chdb, ClickHouse's own Python package.

chdb 3.7.2 is ClickHouse 25.8, the version that deploy/ pins, and its library holds the whole of `clickhouse server`
except Keeper. `make build/clickhouse/ready` installs it. Today's chdb is the newest ClickHouse. It opens the server's
HTTP port when asked, but has no replication.
"""

import os
import socket
import subprocess
import sys
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from http.client import HTTPConnection
from pathlib import Path
from urllib.parse import quote
from xml.sax.saxutils import escape

import clickhouse_connect
import pytest

from tests.support.services import eventually
from tests.support.valkey import free_port

CLUSTER = "main"
USER, PASSWORD = "us3r", "s3cret/@:#?é"

_PINNED_LIBRARY = Path(__file__).parents[2] / "build/clickhouse/chdb/_chdb.abi3.so"
_ZOOKEEPER_JAR = Path("/usr/share/java/zookeeper.jar")
# The symbol is mainEntryClickHouseServer(int, char **).
_RUN_PINNED = f"""
import ctypes, sys
arguments = (ctypes.c_char_p * 3)(b"clickhouse-server", b"--config-file=config.xml")
sys.exit(ctypes.CDLL({str(_PINNED_LIBRARY)!r})._Z25mainEntryClickHouseServeriPPc(2, arguments))
"""
# The port stays open while the query runs. chdb reads config.xml from the current folder.
_RUN_NEWEST = """
import chdb, os
wait = "SELECT sum(sleepEachRow(1)) FROM numbers(3600) SETTINGS max_block_size = 1"
chdb._chdb.query(f"SYSTEM START LISTEN HTTP; {wait}", "TabSeparated", path=os.path.abspath("data"))
"""
_CONFIG = """
<clickhouse>
  <logger><level>warning</level><console>1</console></logger>
  <listen_host>127.0.0.1</listen_host>
  <http_port>{port}</http_port>
  <path>{folder}/data/</path>
  <users_config>{folder}/users.xml</users_config>
  <!-- chdb's defaults for these pools are 0 to 2 threads, far below a server's. -->
  <background_pool_size>16</background_pool_size>
  <background_fetches_pool_size>8</background_fetches_pool_size>
  <background_common_pool_size>4</background_common_pool_size>
  <background_schedule_pool_size>16</background_schedule_pool_size>
  <background_distributed_schedule_pool_size>2</background_distributed_schedule_pool_size>
</clickhouse>
"""
_USERS = f"""
<clickhouse>
  <profiles><default/></profiles>
  <users>
    <default><password/></default>
    <{USER}><password>{escape(PASSWORD)}</password><access_management>1</access_management></{USER}>
  </users>
</clickhouse>
"""
_NODE = """
<clickhouse>
  <tcp_port>{tcp_port}</tcp_port>
  <interserver_http_host>127.0.0.1</interserver_http_host>
  <interserver_http_port>{interserver_port}</interserver_http_port>
  <zookeeper><node><host>127.0.0.1</host><port>{keeper_port}</port></node></zookeeper>
  <distributed_ddl><path>/clickhouse/task_queue/ddl</path></distributed_ddl>
  <macros><shard>{shard}</shard><replica>{replica}</replica></macros>
  <remote_servers><{cluster}>{shards}</{cluster}></remote_servers>
</clickhouse>
"""


@dataclass
class Server:
    """`process` is for tests that stop or kill the server."""

    port: int
    process: subprocess.Popen
    folder: Path

    def url(self, database=""):
        return f"http://{USER}:{quote(PASSWORD, safe='')}@127.0.0.1:{self.port}/{database}"

    def client(self, database="default", **options):
        return client_at(self.port, database, **options)


def client_at(port, database, **options):
    login = {"username": USER, "password": PASSWORD, "database": database, "autogenerate_session_id": False}
    return clickhouse_connect.get_client(host="127.0.0.1", port=port, compress=False, **login, **options)


@contextmanager
def pinned_server(folder, *overrides, users=_USERS, answers=None):
    """Runs the version that deploy/ pins. Each override is the text of a file in config.d/, such as TLS settings.

    If the overrides move the HTTP port, `answers()` must tell when the server has started.
    """
    with _starting(folder, _pinned_program(), overrides, users) as wait:
        yield wait(answers)


@contextmanager
def newest_server(folder):
    with _starting(folder, _RUN_NEWEST, (), _USERS) as wait:
        yield wait()


@contextmanager
def cluster(folder, shards, replicas, weights=None):
    """Runs ZooKeeper and the cluster CLUSTER, of the pinned version. Yields a list of servers for each shard."""
    program = _pinned_program()
    ports = [[free_port() for _ in range(replicas)] for _ in range(shards)]
    member = "<replica><host>127.0.0.1</host><port>{}</port></replica>".format
    members = "".join(
        f"<shard><weight>{weight}</weight><internal_replication>true</internal_replication>"
        f"{''.join(map(member, each))}</shard>"
        for each, weight in zip(ports, weights or [1] * shards, strict=True)
    )
    with ExitStack() as stack:
        shared = {"keeper_port": stack.enter_context(_zookeeper(folder / "zookeeper")), "shards": members}

        def start(shard, replica):
            own = {"tcp_port": ports[shard][replica], "interserver_port": free_port()}
            node = _NODE.format(cluster=CLUSTER, shard=shard, replica=replica, **own, **shared)
            return stack.enter_context(_starting(folder / f"node-{shard}-{replica}", program, [node], _USERS))

        waits = [[start(shard, replica) for replica in range(replicas)] for shard in range(shards)]
        yield [[wait() for wait in shard] for shard in waits]


@contextmanager
def started_again(server):
    """Runs a server that was killed, with its data and on its ports."""
    with _running(server.process.args, server.folder, CLICKHOUSE_WATCHDOG_ENABLE="0") as (server.process, wait_until):
        wait_until(lambda: _pings(server.port))
        yield


def _pinned_program():
    _require(_PINNED_LIBRARY, "`make build/clickhouse/ready` installs it")
    return _RUN_PINNED


def _require(path, advice):
    if not path.exists():
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(f"needs {path}: {advice}")


@contextmanager
def _starting(folder, program, overrides, users):
    """Starts a server, and yields a function that waits until it answers. Several servers can thus start at once."""
    (folder / "config.d").mkdir(parents=True, exist_ok=True)
    port = free_port()
    (folder / "config.xml").write_text(_CONFIG.format(port=port, folder=escape(str(folder))))
    (folder / "users.xml").write_text(users)
    for index, override in enumerate(overrides):
        (folder / "config.d" / f"{index}.xml").write_text(override)
    with _running([sys.executable, "-c", program], folder, CLICKHOUSE_WATCHDOG_ENABLE="0") as (process, wait_until):

        def wait(answers=None):
            wait_until(answers or (lambda: _pings(port)))
            return Server(port, process, folder)

        yield wait


def _pings(port):
    with suppress(OSError), closing(HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("GET", "/ping")
        return connection.getresponse().read() == b"Ok.\n"


@contextmanager
def _zookeeper(folder):
    """Yields its port. ClickHouse uses ZooKeeper and Keeper through the same protocol."""
    _require(_ZOOKEEPER_JAR, "install Debian's libzookeeper-java and default-jre-headless")
    folder.mkdir(parents=True)
    port = free_port()
    settings = {"dataDir": "data", "clientPortAddress": "127.0.0.1", "clientPort": port, "forceSync": "no"}
    settings |= {"admin.enableServer": "false", "maxSessionTimeout": 120_000}
    (folder / "zoo.cfg").write_text("".join(f"{name}={value}\n" for name, value in settings.items()))
    java = ["java", "-Xmx256m", "-XX:+UseSerialGC", "-XX:TieredStopAtLevel=1", "-cp", _ZOOKEEPER_JAR]
    with _running([*java, "org.apache.zookeeper.server.ZooKeeperServerMain", "./zoo.cfg"], folder) as (_, wait_until):
        wait_until(lambda: _serves(port))
        yield port


def _serves(port):
    with suppress(OSError), socket.create_connection(("127.0.0.1", port), timeout=5) as connection:
        connection.sendall(b"srvr")
        return connection.recv(100).startswith(b"Zookeeper version")


@contextmanager
def _running(command, folder, **environment):
    """Yields the process, and a function that waits for a condition and fails if the process ends first."""
    log = folder / "server.log"
    with (
        log.open("w") as output,
        subprocess.Popen(command, cwd=folder, stdout=output, stderr=output, env=os.environ | environment) as process,
    ):

        def wait_until(condition):
            eventually(lambda: process.poll() is not None or condition())
            assert process.poll() is None, log.read_text()

        try:
            yield process, wait_until
        finally:
            process.kill()
