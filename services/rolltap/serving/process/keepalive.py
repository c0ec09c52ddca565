"""Socket options that make the kernel notice a vanished peer on an HTTP connection, as gRPC's pings do on gRPC's."""

import socket

from rolltap._wire.channels import ANSWER_SECONDS, QUIET_SECONDS

SILENT_SECONDS = QUIET_SECONDS + ANSWER_SECONDS
_PROBES = 3


def _tcp(**values: int) -> list[tuple[int, int, int]]:
    """The options among these that this system has. Linux has them all."""
    return [
        (socket.IPPROTO_TCP, getattr(socket, name), value) for name, value in values.items() if hasattr(socket, name)
    ]


# These probe a connection that has nothing to send.
KEEPALIVE = [
    (socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1),
    *_tcp(TCP_KEEPIDLE=QUIET_SECONDS, TCP_KEEPINTVL=ANSWER_SECONDS // _PROBES, TCP_KEEPCNT=_PROBES),
]
# These also close a connection whose data is not acknowledged, or not read. So they suit a request to a server, and not
# a reply to a caller that may read slowly.
CALLING = [*KEEPALIVE, *_tcp(TCP_USER_TIMEOUT=1000 * SILENT_SECONDS)]


def calling_socket(address: tuple[int, int, int, str, object]) -> socket.socket:
    """Makes a socket with `CALLING`, for an entry of `getaddrinfo`."""
    made = socket.socket(*address[:3])
    for option in CALLING:
        made.setsockopt(*option)
    return made
