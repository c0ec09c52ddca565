"""ClickHouse's HTTP interface on the embedded engine, so that the real HTTP client can be tested without a server."""

import base64
import email.policy
import re
import socket
import threading
import uuid
from contextlib import closing, contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, quote, urlsplit

import chdb
import clickhouse_connect

USER, PASSWORD = "us3r", "s3cret/@:#?é"
_NOT_SETTINGS = {"database", "query", "query_id", "wait_end_of_query", "client_protocol_version"}


class Front(ThreadingHTTPServer):
    """Set `down` to have connections dropped, and `refuse` to a function from a statement to an error, or None."""

    def __init__(self, folder, tls):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.folder, self.tls, self.password = folder, tls, PASSWORD
        self.down, self.refuse = False, lambda statement: None
        self.connections = set()
        self.daemon_threads = False  # so that closing waits until each has let go of the engine

    def url(self, database=""):
        scheme = "https" if self.tls else "http"
        return f"{scheme}://{USER}:{quote(PASSWORD, safe='')}@127.0.0.1:{self.server_port}/{database}"

    def client(self, database):
        login = {"username": USER, "password": PASSWORD, "database": database, "autogenerate_session_id": False}
        return clickhouse_connect.get_client(host="127.0.0.1", port=self.server_port, compress=False, **login)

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
    """`tls` is a server's SSLContext. The engine allows one folder in a process at a time, which fronts may share."""
    with closing(chdb.connect(str(folder / "engine"))), Front(folder, tls) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
            for connection in server.connections:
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
        try:
            self._check_login()
            status, reply = 200, self._run(body)
        except RuntimeError as failure:
            status, reply = 500, str(failure).encode()
        self.send_response(status)
        if status != 200:
            self.send_header("X-ClickHouse-Exception-Code", re.search(rb"\d+", reply)[0].decode())
        self.send_header("Content-Length", str(len(reply)))
        self.end_headers()
        self.wfile.write(reply)

    def _check_login(self):
        if self.headers["X-ClickHouse-SSL-Certificate-Auth"] == "on":
            if self.headers["X-ClickHouse-User"] == USER and self.connection.getpeercert():
                return
        elif self.headers["Authorization"] == "Basic " + _base64(f"{USER}:{self.server.password}"):
            return
        raise RuntimeError(f"Code: 516. DB::Exception: {USER}: Authentication failed. (AUTHENTICATION_FAILED)")

    def _run(self, body):
        fields = dict(parse_qsl(urlsplit(self.path).query, keep_blank_values=True))
        if "multipart" in (kind := self.headers.get("Content-Type", "")):
            form = email.message_from_bytes(f"Content-Type: {kind}\r\n\r\n".encode() + body, policy=email.policy.HTTP)
            for part in form.iter_parts():
                fields[part.get_param("name", header="Content-Disposition")] = part.get_payload(decode=True).decode()
            body = fields["query"].encode()
        parameters = {name[6:]: fields.pop(name) for name in list(fields) if name.startswith("param_")}
        data, form = None, "TabSeparated"
        if insert := re.match(rb"(INSERT INTO [^\n]*) FORMAT (\w+)\n", body):
            body, form, data = insert[1], insert[2].decode(), body[insert.end() :]
        elif select := re.search(rb"\sFORMAT (\w+)$", body):
            body, form = body[: select.start()], select[1].decode()
        statement = body.decode()
        if refusal := self.server.refuse(statement):
            raise RuntimeError(refusal)

        with closing(chdb.connect(str(self.server.folder / "engine"))) as engine:
            settings = (f"{name} = '{value}'" for name, value in fields.items() if name not in _NOT_SETTINGS)
            engine.query(f"SET {', '.join(['max_threads = 1', *settings])}")
            engine.query(f"USE `{fields.get('database', 'default')}`")
            if data is None:
                return engine.query(statement, form, params=parameters).bytes()
            path = self.server.folder / uuid.uuid4().hex
            path.write_bytes(data)
            engine.query(f"{statement} FROM INFILE '{path}' FORMAT {form}")
            path.unlink()
            return b""


def _base64(text):
    return base64.b64encode(text.encode()).decode()
