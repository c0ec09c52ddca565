"""The check of the Host header that stops DNS rebinding."""

import ipaddress

from aiohttp import web

from rolltap.serving.auth.access import Access, is_loopback


def needs_direct_host(host: str, access: Access) -> bool:
    """Whether a service that listens on `host` must refuse requests for which `is_direct` is false.

    In DNS rebinding, a web page points its own host name at 127.0.0.1, so the browser treats the service as the page's
    origin. That page has no token and no certificate for its name, so either makes any Host header safe.
    """
    return is_loopback(host) and not (access.has_token or access.tls_cert)


def is_direct(request: web.Request) -> bool:
    """Whether the Host header is localhost or an IP address, which no other site can have as its name."""
    name = request.host.lower().rpartition("]")[0][1:] or request.host.lower().partition(":")[0]
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return name == "localhost"
    return True
