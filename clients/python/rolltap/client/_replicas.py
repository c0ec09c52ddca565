"""Takes turns over a client's addresses. gRPC does that within one name, but its own lists take only IP addresses."""

import itertools
import time

from rolltap._wire.errors import invalid

# Seconds for which an address is skipped after it was unreachable or stopping.
_SHUN_SECONDS = 1.0


class Replicas:
    """Chooses the address for each call.

    Threads may share it without a lock: a race costs at most one call to an address that is down.
    """

    def __init__(self, address: str) -> None:
        whole = ":///" in address or address.startswith(("ipv4:", "ipv6:", "unix:"))  # gRPC's own schemes
        self.addresses = [address] if whole else list(dict.fromkeys(each.strip() for each in address.split(",")))
        if not whole and "://" in address:
            raise invalid("address", f"give HOST:PORT without a scheme, not {address!r}")
        if not all(self.addresses):
            raise invalid("address", f"give HOST:PORT, or several with commas between them, not {address!r}")
        self.last_answered: str | None = None
        self._turns = itertools.count()
        self._failed_at: dict[str, float] = {}

    def pick(self) -> str:
        if usable := self._usable():
            return usable[next(self._turns) % len(usable)]
        return min(self.addresses, key=self._failed_at.__getitem__)

    def failed(self, address: str) -> None:
        self._failed_at[address] = time.monotonic()

    def _usable(self) -> list[str]:
        since = time.monotonic() - _SHUN_SECONDS
        return [each for each in self.addresses if self._failed_at.get(each, since) <= since]
