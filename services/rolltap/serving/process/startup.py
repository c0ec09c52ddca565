"""Errors at start-up, and the addresses that a service listens on. Imports only the standard library."""

import errno
import ipaddress
import re
import socket
from pathlib import Path


class StartupError(Exception):
    """A service cannot start. The message is one line that tells the operator what to do."""


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def split_address(address: str) -> tuple[str, int] | None:
    """The host and port of HOST:PORT, or None if it is not that."""
    match = re.fullmatch(r"(?:\[([0-9a-fA-F:.]+)\]|([\w.-]+)):([0-9]{1,5})", address)
    if not match or not 0 < int(match[3]) < 65536:
        return None
    try:
        if match[1]:
            ipaddress.IPv6Address(match[1])
    except ValueError:
        return None
    return match[1] or match[2], int(match[3])


def reachable(address: str) -> str:
    """The address at which this machine can call a service that listens on `address`.

    A wildcard host becomes 127.0.0.1, because no certificate names a wildcard address.
    """
    host, _, port = address.rpartition(":")
    return f"127.0.0.1:{port}" if host in ("", "0.0.0.0", "[::]") else address


def check_port(host: str, port: int, flag: str = "--port") -> None:
    """Raises if the port cannot be bound, so that a service fails before it loads a model. It does not listen."""
    try:
        family, kind, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        with socket.socket(family, kind) as probe:
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            probe.bind(address)
    except OSError as failure:
        where = join_address(host, port)
        if failure.errno == errno.EADDRINUSE:
            raise StartupError(f"{where} is in use: stop what listens there, or choose another {flag}") from None
        raise StartupError(f"cannot listen on {where} ({failure.strerror}): check --host and {flag}") from None


def model_error(
    model: str, failure: Exception, advice: str = "give --model a Hugging Face name or a folder"
) -> StartupError:
    """Turns what transformers raised while loading `model` into a one-line StartupError."""
    cause = next(iter(str(failure).strip().splitlines()), type(failure).__name__).rstrip(".")
    if model.startswith(("/", ".", "~")) and not Path(model).is_dir():
        cause = "there is no such folder"  # transformers would call it a malformed name
    elif "trust_remote_code" in str(failure):
        cause = "it comes with Python code, which runs only with --trust-remote-code"
    return StartupError(f"cannot load the model {model!r} ({cause}): {advice}")
