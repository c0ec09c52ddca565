"""Parses and resolves worker URLs, and chooses the engine adapter for each."""

import asyncio
import socket
from urllib.parse import urlsplit

from rolltap._wire.credentials import Credentials
from rolltap.router.config import RouterConfig
from rolltap.router.engines.base import Engine
from rolltap.router.engines.grpc import GrpcEngine
from rolltap.router.engines.http.engine import HttpEngine
from rolltap.serving.process.startup import join_address, split_address

DNS = "dns+"
FORMS = "grpc://HOST:PORT or http[s]://HOST:PORT"


def normal_url(url: str) -> str | None:
    """Returns the canonical spelling of a worker's URL, or None if the URL is not of one of the `FORMS`."""
    text = url.lower().removesuffix("/")
    try:
        parts = urlsplit(text)
    except ValueError:
        return None
    # The comparison refuses a path, a query, a fragment, and the whitespace that urlsplit drops.
    if len(url) >= 300 or parts.scheme not in ("grpc", "http", "https") or text != f"{parts.scheme}://{parts.netloc}":
        return None
    address = split_address(parts.netloc)  # urlsplit alone accepts a user, port 0, and a space in the host
    return f"{parts.scheme}://{join_address(*address)}" if address else None


def new_engine(url: str, config: RouterConfig) -> Engine:
    """Returns the adapter for a URL. rolltap's access token goes only to gRPC workers; others get --engine-token."""
    calling = config.access.calling
    if url.startswith("grpc://"):
        return GrpcEngine(url, calling)
    return HttpEngine(url, config.model, Credentials(config.engine_token, calling.tls), config.trust_remote_code)


async def resolve(url: str) -> set[str]:
    """Returns a URL for each IP address of a canonical URL's host, such as a headless Service. Raises OSError."""
    parts = urlsplit(url)
    found = await asyncio.get_running_loop().getaddrinfo(parts.hostname, parts.port, type=socket.SOCK_STREAM)
    # Only one address family is kept, so that a pod with both an IPv4 and an IPv6 address counts as one worker.
    family = min(entry[0] for entry in found)
    return {f"{parts.scheme}://{join_address(str(at[0]), int(at[1]))}" for kind, *_, at in found if kind == family}
