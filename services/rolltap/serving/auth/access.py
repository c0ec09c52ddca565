"""Who may call a service, and what it presents when it calls others."""

import hashlib
import hmac
import ipaddress
import socket
from dataclasses import dataclass, field
from enum import IntEnum
from pathlib import Path

from rolltap._wire.credentials import Credentials, clean_token
from rolltap._wire.errors import error
from rolltap._wire.tls import Tls, read_pems
from rolltap.serving.process.startup import StartupError


class Role(IntEnum):
    """What a caller may do. Each role includes the roles before it."""

    ANYONE = 0
    CLIENT = 1
    ADMIN = 2


@dataclass(frozen=True)
class Access:
    """A service's tokens and TLS files. Each field is a flag of every service."""

    token: str | None = field(default=None, repr=False)
    admin_token: str | None = field(default=None, repr=False)
    tls_cert: Path | None = None
    tls_key: Path | None = None
    tls_ca: Path | None = None
    tls_server_name: str | None = None
    tls_client_ca: Path | None = None
    allow_unauthenticated: bool = False

    def __post_init__(self) -> None:
        for name, flag in (("token", "--token"), ("admin_token", "--admin-token")):
            if (token := getattr(self, name)) is not None:
                object.__setattr__(self, name, clean_token(token, flag))
        if (self.tls_key or self.tls_client_ca) and not self.tls_cert:
            raise StartupError(f"{'--tls-key' if self.tls_key else '--tls-client-ca'} needs --tls-cert")
        if self.tls_server_name and not self.tls_ca:
            raise StartupError("--tls-server-name needs --tls-ca, which turns TLS on for this service's calls")
        for tls in filter(None, (self.listening, self.calling.tls)):
            read_pems(tls)

    @property
    def has_token(self) -> bool:
        return bool(self.token or self.admin_token)

    @property
    def listening(self) -> Tls | None:
        return Tls(ca=self.tls_client_ca, cert=self.tls_cert, key=self.tls_key) if self.tls_cert else None

    @property
    def calling(self) -> Credentials:
        """The credentials that this service presents to rolltap's other services."""
        tls = Tls(ca=self.tls_ca, cert=self.tls_cert, key=self.tls_key, server_name=self.tls_server_name)
        return Credentials(self.admin_token or self.token, tls if self.tls_ca else None)

    def check_host(self, host: str) -> None:
        if not (self.has_token or self.allow_unauthenticated or is_loopback(host)):
            raise StartupError(
                f"--host {host!r} is not a loopback address, and no token is set: "
                "set ROLLTAP_TOKEN, or give --allow-unauthenticated"
            )

    def require(self, role: Role | None, authorization: str | None, what: str) -> None:
        """Raises unless the `authorization` header grants `role`.

        `what` names the call for the error. A role of None means that the call declared none, and is always refused.
        """
        if role is None:
            raise error("PERMISSION_DENIED", f"{what} has no declared role, so nobody may call it")
        if role == Role.ANYONE or not self.has_token:
            return
        scheme, _, token = (authorization or "").partition(" ")
        if scheme.lower() != "bearer":
            raise error("UNAUTHENTICATED", f"{what} needs a token: set ROLLTAP_TOKEN, or send `authorization: Bearer`")
        is_admin, is_client = (_same(token.strip(), known) for known in (self.admin_token or self.token, self.token))
        if not (is_admin or is_client):
            raise error("UNAUTHENTICATED", f"the token for {what} is not one of this service's")
        if role == Role.ADMIN and not is_admin:
            raise error("PERMISSION_DENIED", f"{what} needs the admin token, and this is the client token")


OPEN = Access()


def is_loopback(host: str) -> bool:
    """Whether every address of the host is a loopback address."""
    try:
        return all(ipaddress.ip_address(found[4][0]).is_loopback for found in socket.getaddrinfo(host, None))
    except (OSError, ValueError):
        return False


def _same(given: str, known: str | None) -> bool:
    """Compares two tokens by their digests, so that the time taken reveals neither content nor length."""
    first, second = (hashlib.sha256(text.encode(errors="replace")).digest() for text in (given, known or ""))
    return hmac.compare_digest(first, second) and known is not None
