"""The flags for tokens, TLS and remote code."""

import os
from dataclasses import fields
from pathlib import Path
from typing import Annotated, Any, TypedDict

import typer

from rolltap._wire.tls import Tls
from rolltap.cli.flags.groups import Group
from rolltap.serving.auth.access import Access
from rolltap.serving.process.startup import StartupError


def _file(text: str) -> Any:
    # typer's check for a readable file is off, because its error quotes the value, which may be a private key that was
    # given in place of its path.
    return typer.Option(metavar="FILE", readable=False, help=text)


def _secret(text: str) -> Any:
    return typer.Option(
        metavar="TOKEN", help=f"{text} Prefer the environment variable: other users can read a command line."
    )


_Key = Annotated[Path | None, _file("The private key of --tls-cert, if that is not in the same file.")]
_ServerName = Annotated[
    str | None, typer.Option(metavar="NAME", help="The name to expect in a called service's certificate.")
]


def _read_access(
    token: Annotated[
        str | None, _secret("The token that callers need. Without --admin-token, it is the admin token too.")
    ] = None,
    admin_token: Annotated[
        str | None, _secret("The token for fleet control, weight updates, SQL and deletion.")
    ] = None,
    tls_cert: Annotated[Path | None, _file("Serve TLS with this PEM chain, and present it to other services.")] = None,
    tls_key: _Key = None,
    tls_ca: Annotated[Path | None, _file("Call other services over TLS, and trust these authorities.")] = None,
    tls_server_name: _ServerName = None,
    tls_client_ca: Annotated[Path | None, _file("Require a client certificate from these authorities.")] = None,
    allow_unauthenticated: Annotated[
        bool, typer.Option("--allow-unauthenticated", help="Listen beyond loopback without a token.")
    ] = False,
) -> Access:
    return Access(token, admin_token, tls_cert, tls_key, tls_ca, tls_server_name, tls_client_ca, allow_unauthenticated)


class Login(TypedDict):
    """The keyword arguments with which a client authenticates."""

    token: str
    tls: Tls | bool


def _read_login(
    token: Annotated[str | None, _secret("The service's client or admin token.")] = None,
    tls_ca: Annotated[Path | None, _file("Use TLS, and trust these authorities.")] = None,
    tls_cert: Annotated[Path | None, _file("Use TLS, and present this certificate.")] = None,
    tls_key: _Key = None,
    tls_server_name: _ServerName = None,
) -> Login:
    tls = Tls(ca=tls_ca, cert=tls_cert, key=tls_key, server_name=tls_server_name)
    return Login(token=token or "", tls=tls if tls != Tls() else False)


AccessFlags = Annotated[Access, Group(_read_access)]
LoginFlags = Annotated[Login, Group(_read_login)]
EngineToken = Annotated[str | None, _secret("The API key of SGLang and vLLM workers.")]
TrustRemoteCode = Annotated[
    bool, typer.Option("--trust-remote-code", help="Run the Python code that comes with the model.")
]


def share_access(access: Access) -> None:
    """Passes the access settings to child services through the environment.

    Arguments would expose the tokens to every user of the machine.
    """
    if bool(access.tls_cert) != bool(access.tls_ca):
        raise StartupError("these services call each other, so give both --tls-cert and --tls-ca, or neither")
    for each in fields(access):
        if value := getattr(access, each.name):
            os.environ[f"ROLLTAP_{each.name.upper()}"] = str(value)
