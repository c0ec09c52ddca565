"""A connection to Valkey or Redis. The session keys and scripts are in valkey_sessions.py."""

import logging
import re
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager
from typing import Any
from urllib.parse import parse_qsl, unquote, urlsplit

from redis import exceptions
from redis.asyncio import BlockingConnectionPool, Redis, SSLConnection
from redis.asyncio.retry import Retry
from redis.backoff import ConstantBackoff

from rolltap._wire.errors import error
from rolltap._wire.tls import Tls
from rolltap.serving.process.startup import StartupError, join_address

log = logging.getLogger(__name__)

Script = Callable[..., Awaitable[Any]]

# A server at its memory limit checks only a script's first write, and allows that write if it is a removal. This line
# of Lua removes a key that never exists, so that the script can then make the small writes that reads and pauses need.
PAST_MEMORY_LIMIT = "redis.call('DEL', 'rolltap:unused')"

# After a failover, a connection to the old primary stays open, and could still read. So each script ends with a write
# that changes nothing, and that a replica refuses. The client then connects again, which resolves the address again.
_ON_PRIMARY = """
local result = (function()
{}
end)()
local probe = redis.pcall('DEL', 'rolltap:unused')
return type(probe) == 'table' and probe.err:find('^READONLY') and probe or result
"""
_REPLICA_ERRORS = (exceptions.ReadOnlyError, exceptions.MasterDownError)

_CONNECTIONS = 32
_CONNECT_SECONDS = 3.0
_REPLY_SECONDS = 10.0
_TLS_OPTIONS = ("ssl_ca_certs", "ssl_certfile", "ssl_keyfile", "ssl_server_name")
_NEEDED = {"appendonly": "yes", "appendfsync": "always", "maxmemory-policy": "noeviction"}


class _TlsConnection(SSLConnection):
    """Can check the server's certificate against another name than the host's, which the library has no option for."""

    def __init__(self, ssl_server_name: str | None = None, **settings: Any) -> None:
        super().__init__(**settings)
        self._server_name = ssl_server_name

    def _connection_arguments(self) -> Mapping[str, Any]:
        return {**super()._connection_arguments(), "server_hostname": self._server_name}


class Valkey:
    def __init__(self, url: str, tls: Tls | None) -> None:
        settings = _parse(url)
        if tls and "connection_class" in settings:  # TLS files that the URL names take precedence
            settings.setdefault("ssl_ca_certs", tls.ca)
            if "ssl_certfile" not in settings:
                settings |= {"ssl_certfile": tls.cert, "ssl_keyfile": tls.key}
        self.address = join_address(settings["host"], settings["port"])
        self._password: str | None = settings["password"]
        self.client = Redis.from_pool(
            BlockingConnectionPool(
                max_connections=_CONNECTIONS,
                timeout=_REPLY_SECONDS,
                socket_connect_timeout=_CONNECT_SECONDS,
                socket_timeout=_REPLY_SECONDS,
                retry=Retry(ConstantBackoff(0.05), 1),
                retry_on_error=_REPLICA_ERRORS,
                protocol=2,
                **settings,
            )
        )

    def script(self, source: str) -> Script:
        """Wraps a Lua script as a function of its ARGV.

        The script must be safe to repeat, because it is sent again if its reply is lost.
        """
        script = self.client.register_script(_ON_PRIMARY.format(source))

        async def call(*arguments: str | bytes | float) -> Any:
            try:
                return await script(args=arguments)
            except (exceptions.RedisError, OSError) as failure:
                message = f"the store at {self.address} failed: {self.describe(failure)}"
                if isinstance(failure, _REPLICA_ERRORS):
                    message += " (--store needs an address that leads to the primary)"
                raise error("STORE_UNAVAILABLE", message, retry_after=1.0) from None

        return call

    def describe(self, failure: Exception) -> str:
        """Returns an error's text on one line, without the password, which a server may quote in a refused command."""
        text = str(failure).partition(", with args beginning")[0] or type(failure).__name__
        return " ".join((text.replace(self._password, "***") if self._password else text).split()).rstrip(".")


@asynccontextmanager
async def open_valkey(url: str, tls: Tls | None = None) -> AsyncIterator[Valkey]:
    valkey = Valkey(url, tls)
    async with valkey.client:
        try:
            await valkey.client.ping()
            await _check_settings(valkey)
        except (exceptions.RedisError, OSError) as failure:
            if isinstance(failure, exceptions.AuthenticationError | exceptions.NoPermissionError):
                advice = "check the user and password in --store"
            else:
                advice = "start Valkey or Redis there, or correct --store"
            cause = valkey.describe(failure)
            raise StartupError(f"cannot use the store at {valkey.address} ({cause}): {advice}") from None
        yield valkey


async def _check_settings(valkey: Valkey) -> None:
    found: dict[Any, Any] = {}
    try:
        for name in (*_NEEDED, "maxmemory"):
            found |= await valkey.client.config_get(name)
    except exceptions.ResponseError:
        return  # managed servers refuse CONFIG
    if found.get("maxmemory") == "0":
        found.pop("maxmemory-policy", None)  # without a limit, nothing is evicted
    if lacking := [f"`{name} {value}`" for name, value in _NEEDED.items() if found.get(name, value) != value]:
        log.warning("the store at %s can lose stored turns: set %s", valkey.address, ", ".join(lacking))


def _parse(url: str) -> dict[str, Any]:
    """Parses --store into the client's settings.

    The error quotes nothing, because any piece of a malformed URL may be the password.
    """
    refusal = StartupError(
        "--store must be redis://[[USER]:PASSWORD@]HOST[:PORT][/DB], with the password percent-encoded, or the same "
        f"with valkey://; rediss:// and valkeys:// use TLS, and take the options {', '.join(_TLS_OPTIONS)}"
    )
    try:
        parts = urlsplit(url)
        port, options = parts.port, dict(parse_qsl(parts.query, strict_parsing=True))
        (parts.hostname or "").encode("idna")
    except ValueError:
        raise refusal from None
    tls = parts.scheme in ("rediss", "valkeys")
    if (
        not (tls or parts.scheme in ("redis", "valkey"))
        or not parts.hostname
        or not re.fullmatch(r"(/[0-9]{0,9})?", parts.path)
        or parts.fragment
        or options.keys() - (_TLS_OPTIONS if tls else ())
    ):
        raise refusal
    return {
        "host": parts.hostname,
        "port": 6379 if port is None else port,
        "db": int(parts.path[1:] or 0),
        "username": unquote(parts.username or "") or None,
        "password": unquote(parts.password or "") or None,
        **({"connection_class": _TlsConnection, "ssl_check_hostname": True, **options} if tls else {}),
    }
