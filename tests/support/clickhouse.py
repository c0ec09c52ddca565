"""A proxy in front of real ClickHouse servers, for faults. Like a load balancer, it takes the servers in turn."""

import base64
import itertools
import re
import socket
import threading
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import quote

from rolltap.telemetry.config import ServerConfig
from tests.support.clickhouse_servers import PASSWORD, USER, client_at, newest_server

_NOT_PASSED_ON = {"authorization", "x-clickhouse-user", "x-clickhouse-ssl-certificate-auth", "transfer-encoding"}


class Front(ThreadingHTTPServer):
    """Set `down` to have connections dropped, and `refuse` to a function from a statement to an error, or None."""

    def __init__(self, nodes, cluster, tls):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.nodes, self.cluster, self.tls, self.password = nodes, cluster, tls, PASSWORD
        self.down, self.refuse = False, lambda statement: None
        self.turns = itertools.cycle(nodes)
        self.connections = set()

    @property
    def on_cluster(self):
        return f"ON CLUSTER {self.cluster}" if self.cluster else ""

    def url(self, database=""):
        scheme = "https" if self.tls else "http"
        return f"{scheme}://{USER}:{quote(PASSWORD, safe='')}@127.0.0.1:{self.server_port}/{database}"

    def config(self, database="", **fields):
        return ServerConfig(self.url(database), **{"cluster": self.cluster, **fields})

    def client(self, database):
        """What this client inserts is on every node when the insert returns."""
        settings = {"distributed_foreground_insert": 1, "insert_quorum": "auto", "distributed_product_mode": "global"}
        # The service's sequential reads do not see a part that a parallel quorum insert wrote.
        settings |= {"insert_quorum_parallel": 0, "async_insert": 0}
        return client_at(self.server_port, database, settings=settings)

    def get_request(self):
        connection, address = super().get_request()
        if self.tls:
            connection = self.tls.wrap_socket(connection, server_side=True)
        self.connections.add(connection)
        return connection, address


def disk_full(statement):
    return "Code: 243. DB::Exception: Cannot reserve 1 MiB. (NOT_ENOUGH_SPACE)" if "INSERT" in statement else None


@contextmanager
def front(folder, tls=None):
    """A front, and a server of the newest version behind it. `tls` is a server's SSLContext."""
    with newest_server(folder / "engine") as server, front_of([server], tls=tls) as proxy:
        yield proxy


@contextmanager
def front_of(nodes, cluster=None, tls=None):
    with Front(nodes, cluster, tls) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
            for connection in list(server.connections):
                with suppress(OSError):
                    connection.shutdown(socket.SHUT_RDWR)


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        with suppress(OSError):
            super().handle()

    def log_message(self, *_):
        pass

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        if self.server.down:
            self.close_connection = True
            return
        statement = body.partition(b" FORMAT RowBinary\n")[0].decode(errors="replace")
        if refusal := self._refused_login() or self.server.refuse(statement):
            self._reply(500, {"X-ClickHouse-Exception-Code": re.search(r"\d+", refusal)[0]}, refusal.encode())
            return
        with closing(HTTPConnection("127.0.0.1", next(self.server.turns).port)) as node:
            node.request("POST", self.path, body, {**_passed_on(self.headers), "Authorization": _NODES_LOGIN})
            reply = node.getresponse()
            self._reply(reply.status, _passed_on(reply.headers), reply.read())

    def _reply(self, status, headers, body):
        self.send_response_only(status)
        for name, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def _refused_login(self):
        if self.headers["X-ClickHouse-SSL-Certificate-Auth"] == "on":
            if self.headers["X-ClickHouse-User"] == USER and self.connection.getpeercert():
                return None
        elif self.headers["Authorization"] == _login(USER, self.server.password):
            return None
        return f"Code: 516. DB::Exception: {USER}: Authentication failed. (AUTHENTICATION_FAILED)"


def _passed_on(headers):
    return {name: value for name, value in headers.items() if name.lower() not in _NOT_PASSED_ON}


def _login(user, password):
    return "Basic " + base64.b64encode(f"{user}:{password}".encode()).decode()


_NODES_LOGIN = _login(USER, PASSWORD)
