"""A server, through the real HTTP client."""

import logging
import ssl
from concurrent.futures import ThreadPoolExecutor

import pytest
import trustme
from urllib3.connection import HTTPConnection

from rolltap.client import UnavailableError
from rolltap.serving.process.keepalive import CALLING
from rolltap.serving.process.startup import StartupError
from rolltap.telemetry.clickhouse.remote import open_server
from rolltap.telemetry.config import ServerConfig, TelemetryConfig
from tests.support.clickhouse import PASSWORD, USER, disk_full, front_of
from tests.support.services import eventually, run
from tests.support.valkey import free_port
from tests.telemetry.clickhouse.harness import service
from tests.telemetry.messages import HOOK, assert_same_bits, batch, record, values


def refusal(url, **settings):
    with pytest.raises(StartupError) as failure, open_server(ServerConfig(url, **settings)):
        pass
    message = str(failure.value)
    assert not any(part in message for part in (USER, "s3cret", "\n"))
    return message


def test_a_waiting_read_sees_what_another_replica_commits(server, database, replica):
    name, rows, seen = "it's \\ {é:String}", values(1200, 4), []
    with service(server.config(database)) as other, ThreadPoolExecutor() as threads:
        server.refuse = seen.append
        reading = threads.submit(other.read, name, HOOK, 0, wait=60)
        eventually(lambda: sum("SELECT header" in statement for statement in seen) > 1)
        for _ in range(2):  # so many rows that their keys do not fit in a URL
            replica.write(*(batch(name, rows[at : at + 1], at) for at in range(1200)), records=[record(name, 1200)])
        assert_same_bits(reading.result(), rows)
        assert other.request(name).prompt_token_ids.tolist() == list(range(1200))


def test_requests_are_listed_in_pages(replica):
    odd = "it's \\ {é:String}\t"
    names = [f"{index:04}{odd}".ljust(250, "'") for index in range(1100)]
    replica.write(records=[record(name, 1, model=odd) for name in names] + [record("other", 1)])
    assert [summary.request_id for summary in replica.requests(model=odd, hook=HOOK)] == names[::-1]


def test_connections_give_up_on_a_vanished_server(store, monkeypatch):
    """tests/serving/test_silence.py shows what these options do."""
    limits, send = set(), HTTPConnection.request

    def request(connection, *arguments, **options):
        send(connection, *arguments, **options)
        limits.add(tuple(connection.sock.getsockopt(level, name) for level, name, _ in CALLING))

    monkeypatch.setattr(HTTPConnection, "request", request)
    run(store.select("SELECT 1"))
    assert tuple(value for *_, value in CALLING) in limits


def test_an_outage_is_retryable_and_tells_no_secret(server, replica, caplog):
    caplog.set_level(logging.DEBUG)
    faults = [("down", True, "Connection"), ("refuse", disk_full, "NOT_ENOUGH_SPACE"), ("password", "new", "refused")]
    for switch, value, cause in faults:

        def write(name=switch):
            replica.write(batch(name, values(3, 4)), records=[record(name, 3)])

        usual = getattr(server, switch)
        setattr(server, switch, value)
        calls = [lambda: replica.request("r"), lambda: replica.delete(["r"]), write]
        for call in calls[switch == "refuse" :]:
            with pytest.raises(UnavailableError, match=cause) as failure:
                call()
            assert (failure.value.reason, failure.value.retry_after) == ("STORE_UNAVAILABLE", 1)
            assert not any(secret in str(failure.value) + caplog.text for secret in (USER, "s3cret"))
        setattr(server, switch, usual)
        write()
        assert_same_bits(replica.read(switch, HOOK, 0), values(3, 4))


def test_an_insert_that_meets_another_replicas_takes_its_turn(server, replica):
    busy = ["Code: 286. DB::Exception: Another quorum insert has been already started."] * 2
    server.refuse = lambda statement: busy.pop() if busy and "INSERT" in statement else None
    replica.write(batch("r", values(3, 4)), records=[record("r", 3)])
    assert not busy
    assert_same_bits(replica.read("r", HOOK, 0), values(3, 4))


def test_a_failure_to_start_names_its_cause(server):
    assert "password was refused" in refusal(server.url(), password="s3cret2")
    assert "Connection refused" in refusal(f"http://{USER}:s3cret@127.0.0.1:{free_port()}")
    assert "knows no cluster nope" in refusal(server.url(), cluster="nope")
    assert "--cluster must be" in refusal(server.url(), cluster="a'b")
    assert "https://" in refusal(server.url(), ca_file="ca.pem")
    assert "s3cret" not in repr(TelemetryConfig(clickhouse=ServerConfig(server.url(), USER, PASSWORD)))
    login, place = f"{USER}:s3cret", f"127.0.0.1:{server.server_port}"
    for url in (
        *("", f"{login}@{place}", f"tcp://{login}@{place}", f"http://{login}/x@{place}"),
        *(f"http://{place}?password=s3cret", f"http://{login}@{place}/a`b", f"http://{login}@[::1"),
    ):
        assert "--clickhouse must be" in refusal(url)


def test_the_certificate_may_have_another_name_than_the_host(server, database, tmp_path):
    authority, context = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("store.test").configure_cert(context)
    authority.cert_pem.write_to_path(ca_file := tmp_path / "ca.pem")
    assert "https://" in refusal(server.url(), server_name="store.test")
    with front_of(server.nodes, server.cluster, context) as secure:
        for name in (None, "other.test"):
            assert "match" in refusal(secure.url(database), ca_file=ca_file, server_name=name)
        with service(secure.config(database, ca_file=ca_file, server_name="store.test")) as replica:
            replica.write(batch("r", values(3, 4)), records=[record("r", 3)])
            assert_same_bits(replica.read("r", HOOK, 0), values(3, 4))


@pytest.mark.one_server
def test_tls_with_a_private_authority_and_a_client_certificate(server, database, tmp_path):
    authority, context = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.configure_trust(context)
    context.verify_mode = ssl.CERT_REQUIRED
    files = {name: tmp_path / name for name in ("ca_file", "cert_file", "key_file")}
    mine = authority.issue_cert("client.test")
    for pem, path in zip(
        (authority.cert_pem, *mine.cert_chain_pems, mine.private_key_pem), files.values(), strict=True
    ):
        pem.write_to_path(path)

    with front_of(server.nodes, server.cluster, context) as secure:
        url, bare = secure.url(database), f"https://127.0.0.1:{secure.server_port}/{database}"
        assert "CERTIFICATE_VERIFY_FAILED" in refusal(url)
        assert "cannot use ClickHouse" in refusal(url, ca_file=files["ca_file"])
        assert "cannot load --clickhouse-ca-file" in refusal(url, ca_file=tmp_path / "absent")
        assert "cannot load --clickhouse-cert-file" in refusal(url, cert_file=files["cert_file"])
        assert "password was refused" in refusal(url, password="wrong", **files)
        with service(ServerConfig(bare, USER, PASSWORD, **files)) as replica:
            replica.write(batch("r", values(3, 4)), records=[record("r", 3)])
        with service(ServerConfig(bare, USER, **files)) as replica:
            assert_same_bits(replica.read("r", HOOK, 0), values(3, 4))
