"""The version that deploy/ pins, with no proxy in front: its own logins, grants and TLS."""

import re
from contextlib import closing
from datetime import date
from pathlib import Path

import pytest

from rolltap.serving.process.startup import StartupError
from rolltap.telemetry.clickhouse.remote import open_server
from rolltap.telemetry.config import ServerConfig
from rolltap.telemetry.sql.allowed_functions import Functions
from rolltap.telemetry.write import sweeps
from tests.support.certificates import Authority
from tests.support.clickhouse_servers import newest_server, pinned_server
from tests.support.services import run
from tests.support.valkey import free_port
from tests.telemetry.clickhouse.harness import service, stored_ids

pytestmark = pytest.mark.clickhouse

DEPLOY = Path(__file__).parents[3] / "deploy"
SECURE = """
<clickhouse>
  <https_port>{port}</https_port>
  <openSSL><server>
    <certificateFile>{tls.cert}</certificateFile><privateKeyFile>{tls.key}</privateKeyFile>
    <caConfig>{tls.ca}</caConfig><verificationMode>relaxed</verificationMode>
  </server></openSSL>
  <access_control_path>access/</access_control_path>
  <access_control_improvements>
    <select_from_system_db_requires_grant>true</select_from_system_db_requires_grant>
  </access_control_improvements>
</clickhouse>
"""


@pytest.fixture(scope="module")
def pinned(tmp_path_factory):
    folder, port = tmp_path_factory.mktemp("pinned"), free_port()
    authority = Authority(folder)
    with pinned_server(folder, SECURE.format(port=port, tls=authority.issue("127.0.0.1"))) as server:
        server.authority, server.secure_url = authority, f"https://127.0.0.1:{port}"
        yield server


@pytest.fixture
def owner(pinned):
    with closing(pinned.client()) as client:
        yield client


def test_it_is_the_version_that_deploy_pins(owner):
    version = ".".join(owner.server_version.split(".")[:2])
    for path in (DEPLOY / "compose.yaml", DEPLOY / "helm/rolltap/values.yaml"):
        assert re.findall(r"clickhouse/clickhouse-server\D*([\d.]+)", path.read_text()) == [version]


def test_it_allows_the_functions_that_the_newest_version_allows(owner, tmp_path):
    with newest_server(tmp_path) as newest, closing(newest.client()) as client:
        expected = Functions(client)
    names = [name for (name,) in owner.query("SELECT name FROM system.functions").result_rows if expected.allows(name)]
    assert {"and", "or", "like", "L2Norm"} < set(names)
    allowed = Functions(owner)
    assert [name for name in names if not allowed.allows(name)] == []


@pytest.mark.parametrize("login", ["password", "certificate"])
def test_a_user_who_is_granted_only_the_database_can_do_everything(pinned, owner, login):
    database, tls = f"with_{login}", pinned.authority.issue("client.test")
    if login == "password":
        owner.command(f"CREATE USER {database} IDENTIFIED BY 's3cret'")
        secrets = {"password": "s3cret"}
    else:
        owner.command(f"CREATE USER {database} IDENTIFIED WITH ssl_certificate SAN 'DNS:client.test'")
        secrets = {"cert_file": tls.cert, "key_file": tls.key}
    owner.command(f"GRANT ALL ON {database}.* TO {database}")
    url = f"{pinned.secure_url}/{database}"
    wrong = ServerConfig(url, database, "wrong", tls.ca)
    with pytest.raises(StartupError, match="the user or password was refused"), open_server(wrong):
        pass

    config = ServerConfig(url, database, ca_file=tls.ca, **secrets)
    with service(config) as replica, open_server(config) as store, closing(pinned.client(database)) as sql:
        replica.write_pair("owner", "sharer")
        assert replica.sql("SELECT request_id FROM requests WHERE turn = 0 AND attempts = 2").rows == [("owner",)]
        assert replica.delete(["owner"]) == 1
        replica.assert_shares("sharer")
        run(sweeps.expire(store, date(2100, 1, 1)))
        run(sweeps.purge(store, 0))
        assert stored_ids(sql) == {}
