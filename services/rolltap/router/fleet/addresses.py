"""Worker URLs, and the adapter for each."""

import asyncio
import socket

from rolltap._wire.credentials import Credentials
from rolltap.router.config import RouterConfig
from rolltap.router.engines.base import Engine
from rolltap.router.engines.grpc import GrpcEngine
from rolltap.router.engines.http.engine import HttpEngine
from rolltap.serving.process.startup import join_address, split_address

DNS = "dns+"
FORMS = "grpc://HOST:PORT or http[s]://HOST:PORT"


def normal_url(url: str) -> str | None:
    """The one spelling of a worker's URL, or None if it is none."""
    scheme, _, address = url.lower().removesuffix("/").partition("://")
    parts = split_address(address) if len(url) < 300 else None
    return f"{scheme}://{join_address(*parts)}" if parts and scheme in ("grpc", "http", "https") else None


def new_engine(url: str, config: RouterConfig) -> Engine:
    """rolltap's own tokens go only to rolltap's own workers."""
    calling = config.access.calling
    if url.startswith("grpc://"):
        return GrpcEngine(url, calling)
    return HttpEngine(url, config.model, Credentials(config.engine_token, calling.tls), config.trust_remote_code)


async def resolve(url: str) -> set[str]:
    """A URL for each address of a name, such as a headless Service's. Raises OSError."""
    scheme, _, address = url.partition("://")
    host, _, port = address.rpartition(":")
    found = await asyncio.get_running_loop().getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)
    # A pod with both kinds of address is one worker.
    family = min(entry[0] for entry in found)
    return {f"{scheme}://{join_address(str(entry[4][0]), int(port))}" for entry in found if entry[0] == family}
