"""A service's own certificate, read again whenever its files change."""

import logging
import ssl
from collections.abc import Callable
from pathlib import Path
from typing import Any, Generic, TypeVar

import grpc

from rolltap._wire.errors import RolltapError
from rolltap._wire.tls import Tls, read_pems, server_context

log = logging.getLogger(__name__)

T = TypeVar("T")


def grpc_credentials(tls: Tls) -> grpc.ServerCredentials:
    def load(tls: Tls) -> Any:
        authorities, key, chain = read_pems(tls)
        return grpc.ssl_server_certificate_configuration([(key or b"", chain or b"")], authorities)

    loaded = _Renewing(tls, load)
    # gRPC calls this before each handshake, and keeps its current certificate if the result is None.
    fetch: Any = lambda: loaded.current if loaded.renew() else None  # noqa: E731
    return grpc.dynamic_ssl_server_credentials(loaded.current, fetch, require_client_authentication=bool(tls.ca))


def https_context(tls: Tls) -> ssl.SSLContext:
    loaded = _Renewing(tls, server_context)

    def choose(connection: ssl.SSLSocket | ssl.SSLObject, *_: object) -> None:
        loaded.renew()
        connection.context = loaded.current

    loaded.current.sni_callback = choose  # runs for each handshake, with or without a name
    return loaded.current


class _Renewing(Generic[T]):
    def __init__(self, tls: Tls, load: Callable[[Tls], T]) -> None:
        self._tls, self._load = tls, load
        self._seen = self._stamps()
        self.current = load(tls)

    def renew(self) -> bool:
        """Reloads the files if they have changed, and returns whether `current` was replaced.

        Files that do not load, as in the middle of a renewal, leave `current` as it was.
        """
        before, self._seen = self._seen, self._stamps()
        if before == self._seen:
            return False
        try:
            self.current = self._load(self._tls)
        except RolltapError as failure:
            log.warning("keeping the certificate that was loaded before: %s", failure)
            return False
        log.info("loaded the renewed certificate %s", self._tls.cert)
        return True

    def _stamps(self) -> list[tuple[int, int, int]]:
        try:
            found = [Path(file).stat() for file in (self._tls.ca, self._tls.cert, self._tls.key) if file]
        except OSError:
            return []
        return [(each.st_ino, each.st_ctime_ns, each.st_size) for each in found]
