"""Ends a process that reaches for any address but its router's."""

import os
import sys

STRAYED = 97


def allow_only(host, port):
    """Watches Python's sockets. A library could catch an exception, so the process exits, before anything is sent."""

    def check(event, arguments):
        if event in ("socket.connect", "socket.sendto", "socket.sendmsg"):
            allowed = arguments[1] in (None, (host, port))
        elif event in ("socket.getaddrinfo", "socket.gethostbyname", "socket.gethostbyaddr"):
            allowed = arguments[0] in (host, host.encode())
        else:
            return
        if not allowed:
            os.write(2, f"{event}{arguments} is not for the router\n".encode())
            os._exit(STRAYED)

    sys.addaudithook(check)
