"""Opens a ClickHouse server or cluster, over HTTP."""

import re
import socket
import ssl
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import partial
from typing import Any, cast
from urllib.parse import unquote, urlsplit

import clickhouse_connect
from clickhouse_connect.driver.client import Client
from clickhouse_connect.driver.httpclient import HttpClient

from rolltap.serving.process.keepalive import CALLING
from rolltap.serving.process.startup import StartupError, split_address
from rolltap.telemetry.clickhouse import errors
from rolltap.telemetry.clickhouse.store import SETTINGS, Store
from rolltap.telemetry.config import ServerConfig
from rolltap.telemetry.tables.ddl import KEEP_EMPTY_PARTS, Layout

# Every server gets these, because its tables may be replicated without --cluster, as they are in ClickHouse Cloud. They
# do nothing to a table that has no replicas.
REPLICA_SETTINGS = {
    # An insert returns once a majority of the table's replicas have the rows.
    "insert_quorum": "auto",
    "insert_quorum_timeout": 30_000,
    # A replica that lacks an acknowledged insert refuses to answer. That works only if a table's inserts take turns.
    "select_sequential_consistency": 1,
    "insert_quorum_parallel": 0,
    # A deletion, a dropped day and a new column have reached every replica when their statement returns.
    "lightweight_deletes_sync": 2,
    "alter_sync": 2,
}
CLUSTER_SETTINGS = {
    # An insert returns once its shards have the rows.
    "distributed_foreground_insert": 1,
    # With no preferred replica, a retry after a lagging replica's refusal may reach another replica.
    "prefer_localhost_replica": 0,
    # A read of one request asks only its shard, and fails if that is down.
    "optimize_skip_unused_shards": 1,
    "skip_unavailable_shards": 0,
    # An INSERT ... SELECT sees all shards, and places its rows as any other insert does.
    "parallel_distributed_insert_select": 0,
}
# Of one or two replicas, a majority is all. Each then has every acknowledged insert, so inserts need not take turns.
_FEW_REPLICAS = 2
_FEW_REPLICAS_SETTINGS = {
    "insert_quorum_parallel": 1,
    "select_sequential_consistency": 0,
    # A replica shows an insert before the other has it. Asking the same replica keeps a read's queries in step.
    "load_balancing": "in_order",
}
# Newer servers ignore `insert_deduplicate`. The first of these turns deduplication off on every version.
_TABLE_SETTINGS = ("replicated_deduplication_window = 0", KEEP_EMPTY_PARTS)

# The most seconds to wait for the server's next bytes. During a long query it sends progress headers.
_TIMEOUT = 60
_PORTS = {"http": 8123, "https": 8443}
_NAME = re.compile(r"[A-Za-z0-9_-]{1,128}")
_ENGINE_QUERY = "SELECT engine FROM system.databases WHERE name = {database:String}"
_SHARDS_QUERY = "SELECT uniqExact(shard_num) FROM system.clusters WHERE cluster = {database:String}"
_REPLICAS_QUERY = """
SELECT count(), min(internal_replication) FROM system.clusters WHERE cluster = {cluster:String} GROUP BY shard_num
"""


@contextmanager
def open_server(config: ServerConfig) -> Iterator[Store]:
    login, database = _parse_url(config)
    if config.cluster is not None and not _NAME.fullmatch(config.cluster):
        raise StartupError("--cluster must be 1 to 128 letters, digits, _ and -")
    shards = _shard_addresses(config)
    settings = {**SETTINGS, **REPLICA_SETTINGS, **(CLUSTER_SETTINGS if config.cluster else {})}
    connect = partial(
        _open_client,
        **login,
        **_tls(config, login),
        settings=settings,
        compress=False,  # activations barely compress
        autogenerate_session_id=False,  # a session stays locked after a timeout, and ties a client to one server
        send_receive_timeout=_TIMEOUT,
    )
    try:
        with closing(connect()) as client:
            layout = _layout(client, database, config.cluster)
            settings |= _quorum_settings(client, layout)
        in_turns = layout.is_replicated and not settings["insert_quorum_parallel"]
        connect = partial(connect, settings=settings)
        shard_connects = [partial(connect, host=host, port=port) for host, port in shards]
        store = Store(connect, layout, in_turns=in_turns, shard_connects=shard_connects)
    except errors.FAILURES as failure:
        raise StartupError(
            f"cannot use ClickHouse at {login['host']}:{login['port']} ({errors.describe(failure)}): "
            "check the server and the --clickhouse flags"
        ) from None
    with closing(store):
        yield store


def _open_client(**arguments: Any) -> Client:
    """Opens a client that notices a vanished server sooner than the library's own keepalive would."""
    client = cast(HttpClient, clickhouse_connect.get_client(**arguments))
    client.http.connection_pool_kw["socket_options"] = [*CALLING, (socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)]
    return client


def _parse_url(config: ServerConfig) -> tuple[dict[str, Any], str]:
    """Returns the client's arguments and the database. A refusal quotes nothing, as the URL may hold a password."""
    refusal = StartupError(
        "--clickhouse must be http[s]://[USER:PASSWORD@]HOST[:PORT][/DATABASE], with the user and password "
        "percent-encoded, and a database of letters, digits, _ and -"
    )
    try:
        url = urlsplit(config.url)
        port = url.port
    except ValueError:
        raise refusal from None
    database = url.path.strip("/") or Layout.database
    if url.scheme not in _PORTS or not url.hostname or url.query or url.fragment or not _NAME.fullmatch(database):
        raise refusal
    return {
        "interface": url.scheme,
        "host": url.hostname,
        "port": port or _PORTS[url.scheme],
        "username": config.user or unquote(url.username or "default"),
        "password": config.password or unquote(url.password or ""),
    }, database


def _shard_addresses(config: ServerConfig) -> list[tuple[str, int]]:
    if config.shards and not config.cluster:
        raise StartupError("--clickhouse-shards needs --cluster")
    addresses = [address for text in config.shards if (address := split_address(text))]
    if len(addresses) < len(config.shards):
        raise StartupError("--clickhouse-shards must be HOST:PORT for each shard, with commas between them")
    return [(f"[{host}]" if ":" in host else host, port) for host, port in addresses]


def _tls(config: ServerConfig, login: dict[str, Any]) -> dict[str, Any]:
    files = {"ca_cert": config.ca_file, "client_cert": config.cert_file, "client_cert_key": config.key_file}
    if not (any(files.values()) or config.server_name):
        return {}
    if login["interface"] != "https":
        raise StartupError("certificates need TLS: give --clickhouse an https:// URL")
    if config.key_file and not config.cert_file:
        raise StartupError("--clickhouse-key-file needs --clickhouse-cert-file")
    flags = "--clickhouse-ca-file"
    try:
        context = ssl.create_default_context(cafile=config.ca_file)
        if config.cert_file:
            flags = "--clickhouse-cert-file and its key"
            context.load_cert_chain(config.cert_file, config.key_file, password="")
    except OSError as failure:
        raise StartupError(f"cannot load {flags} ({failure.strerror}): give unencrypted PEM") from None
    # Without a password, the certificate is what logs the user in.
    mode = "strict" if login["password"] else "mutual"
    paths = {name: str(path) for name, path in files.items() if path}
    return {"tls_mode": mode, "server_host_name": config.server_name, **paths}


def _layout(client: Client, database: str, cluster: str | None) -> Layout:
    named = {"database": database}
    replicated = client.query(_ENGINE_QUERY, named).result_rows == [("Replicated",)]
    if replicated and (cluster or client.query(_SHARDS_QUERY, named).result_rows[0][0] > 1):
        raise StartupError(
            f"the database {database} has the engine Replicated, which rolltap can use only on one shard and without "
            "--cluster: for several shards, give --cluster and a database that does not exist yet"
        )
    return Layout(database, cluster, _TABLE_SETTINGS, replicated)


def _quorum_settings(client: Client, layout: Layout) -> dict[str, Any]:
    """Checks the cluster, and returns the settings that depend on how many replicas its shards have."""
    if not layout.is_replicated:
        return {}
    cluster = layout.cluster or layout.database
    shards = client.query(_REPLICAS_QUERY, {"cluster": cluster}).result_rows
    counts = {count for count, _ in shards}
    # With a single replica, ClickHouse 25.8 waits for a majority until the insert times out.
    quorum = {"insert_quorum": 0} if counts == {1} else {}
    if not layout.cluster:
        return quorum
    if not shards:
        raise StartupError(f"the server knows no cluster {cluster}: give --cluster a name from system.clusters")
    if any(count > 1 and not internal for count, internal in shards):
        raise StartupError(f"the cluster {cluster} would write each row to every replica: set its internal_replication")
    if 1 in counts and len(counts) > 1:
        raise StartupError(f"the cluster {cluster} replicates only some of its shards: give each a second replica")
    return quorum | (_FEW_REPLICAS_SETTINGS if max(counts) <= _FEW_REPLICAS else {})
