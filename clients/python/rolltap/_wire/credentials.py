"""A caller's token and TLS settings, and the one function that opens gRPC channels."""

import os
import re
from dataclasses import dataclass, field
from typing import Any, Self

import grpc

from rolltap._wire.channels import BALANCING_OPTIONS, CHANNEL_OPTIONS
from rolltap._wire.errors import invalid
from rolltap._wire.tls import Tls, read_pems


@dataclass(frozen=True)
class Credentials:
    token: str | None = field(default=None, repr=False)
    tls: Tls | None = None

    @classmethod
    def of(cls, token: str | None, tls: Tls | bool | None) -> Self:
        """Checks a public client's `token` and `tls` arguments. None takes the setting from the environment."""
        if token is None:
            token = os.environ.get("ROLLTAP_TOKEN", "")
        if tls is None:
            names = ("ca", "cert", "key", "server_name")
            found = {name: value for name in names if (value := os.environ.get(f"ROLLTAP_TLS_{name.upper()}"))}
            tls = Tls(**found) if found else False
        if not isinstance(tls, Tls | bool):
            raise invalid("tls", f"must be a Tls, True, False or None, not {type(tls).__name__}")
        credentials = cls(None if token == "" else clean_token(token, "token"), Tls() if tls is True else tls or None)
        if credentials.tls:
            read_pems(credentials.tls)  # reports a bad file now, although the channel may open later
        return credentials

    @property
    def metadata(self) -> tuple[tuple[str, str], ...]:
        """The headers to send with every call. The channel cannot add them: gRPC's call credentials need TLS."""
        return (("authorization", f"Bearer {self.token}"),) if self.token else ()


ANONYMOUS = Credentials()


def clean_token(token: object, name: str) -> str:
    """Checks a token, and strips the line break that often ends a secret's file. A refusal never quotes it."""
    if not (isinstance(token, str) and re.fullmatch(r"[!-~]{1,4096}", token.strip())):
        raise invalid(name, "must be 1 to 4096 printable ASCII characters, without spaces")
    return token.strip()


def open_channel(address: str, tls: Tls | None, *, aio: bool = False, balanced: bool = True) -> Any:
    options = [*CHANNEL_OPTIONS, *(BALANCING_OPTIONS if balanced else ())]
    # gRPC would also follow https_proxy and http_proxy, even to loopback. Those are set for the internet, as for
    # downloading a model, so only gRPC's own variable counts.
    options.append(("grpc.enable_http_proxy", int(bool(os.environ.get("grpc_proxy")))))  # noqa: SIM112
    api: Any = grpc.aio if aio else grpc
    if tls is None:
        return api.insecure_channel(address, options)
    name = [("grpc.ssl_target_name_override", tls.server_name)] if tls.server_name else []
    return api.secure_channel(address, grpc.ssl_channel_credentials(*read_pems(tls)), [*options, *name])
