"""Certificate files, checked before use: gRPC itself reports a bad one only as a failed connection."""

import os
import ssl
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn, TypeAlias

from rolltap._wire.errors import invalid

File: TypeAlias = str | os.PathLike[str]


@dataclass(frozen=True, kw_only=True)
class Tls:
    """How to check a service's certificate, and which to present to it. Files are PEM.

    Attributes:
        ca: The authorities to trust. None means the public ones.
        cert: A certificate chain, for a service that requires one.
        key: Its private key. None means that it is in `cert`.
        server_name: The name that the service's certificate must have. None means the address's host.
    """

    ca: File | None = None
    cert: File | None = None
    key: File | None = None
    server_name: str | None = None

    def __post_init__(self) -> None:
        if self.key and not self.cert:
            raise invalid("tls", "a key needs its certificate")
        for name in ("ca", "cert", "key"):
            if file := getattr(self, name):
                if "-----BEGIN" in str(file):  # an error that named this "file" would print the key
                    raise invalid("tls", f"{name} must be a file's path, not its content")
                # This object may be used after the working directory has changed.
                object.__setattr__(self, name, Path(file).absolute())


def client_context(tls: Tls) -> ssl.SSLContext:
    return _load(ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT) if tls.ca else ssl.create_default_context(), tls)


def server_context(tls: Tls) -> ssl.SSLContext:
    """Makes a server's context. If `tls.ca` is set, callers must present a certificate that it signed."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.verify_mode = ssl.CERT_REQUIRED if tls.ca else ssl.CERT_NONE
    return _load(context, tls)


def read_pems(tls: Tls) -> tuple[bytes | None, bytes | None, bytes | None]:
    """Checks the files, and returns the authorities, the key and the chain, in the order that gRPC takes them."""
    server_context(tls)
    return _read(tls.ca), _read(tls.key or tls.cert), _read(tls.cert)


def _load(context: ssl.SSLContext, tls: Tls) -> ssl.SSLContext:
    def refuse_password() -> NoReturn:  # OpenSSL would ask for it on the terminal
        raise invalid("tls", f"the key in {tls.key or tls.cert} is encrypted: give one without a password")

    for file in (tls.ca, tls.cert, tls.key):
        _read(file)  # OpenSSL would not say which is missing
    if tls.ca:
        with _explaining(f"{tls.ca} holds no PEM certificate"):
            context.load_verify_locations(tls.ca)
    if tls.cert:
        with _explaining(f"{tls.cert} holds no PEM certificate"):
            ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(tls.cert)
        with _explaining(f"{tls.key or tls.cert} does not hold the PEM key of the certificate {tls.cert}"):
            context.load_cert_chain(tls.cert, tls.key, refuse_password)
    return context


def _read(file: File | None) -> bytes | None:
    try:
        return Path(file).read_bytes() if file else None
    except OSError as failure:
        raise invalid("tls", f"cannot read {file} ({failure.strerror})") from None


@contextmanager
def _explaining(problem: str) -> Iterator[None]:
    try:
        yield
    except OSError:
        raise invalid("tls", problem) from None
