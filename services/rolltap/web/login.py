"""Signing in: a visitor gives one of the service's tokens once, and gets a cookie that opens only the UI."""

import hashlib
import hmac
import re
import time

from aiohttp import web

from rolltap.client import UnauthenticatedError
from rolltap.serving.auth.access import Access, Role
from rolltap.web.rendering import render

SIGNED_IN_SECONDS = 7 * 86_400


class Login:
    """The cookie is an expiry time and its signature, never the token: browsers send a cookie to every port of a host.

    The key derives from the tokens, so replicas and restarts accept the same cookies, and a new token ends them all.
    """

    def __init__(self, access: Access) -> None:
        self.access = access
        # A slow derivation, so that a stolen cookie is a poor way to guess a weak token.
        self._key = hashlib.pbkdf2_hmac("sha256", f"{access.token} {access.admin_token}".encode(), b"ui", 100_000)
        self.cookie_name = f"rolltap_{self._sign('name')[:8]}"  # UIs on one host keep their cookies apart

    def admits(self, request: web.Request) -> bool:
        if not self.access.has_token:
            return True
        cookie = re.fullmatch(r"([0-9]{1,12})\.([0-9a-f]{64})", request.cookies.get(self.cookie_name, ""))
        return bool(cookie and hmac.compare_digest(cookie[2], self._sign(cookie[1])) and time.time() < int(cookie[1]))

    def new_cookie(self) -> str:
        expiry = str(int(time.time()) + SIGNED_IN_SECONDS)
        return f"{expiry}.{self._sign(expiry)}"

    def _sign(self, text: str) -> str:
        return hmac.digest(self._key, text.encode(), "sha256").hex()


LOGIN = web.AppKey("login", Login)


def form(request: web.Request, destination: str, refused: bool = False) -> web.Response:
    response = render(request, "login", 401, destination=destination, refused=refused)
    response.headers["WWW-Authenticate"] = "Cookie"
    return response


async def sign_in(request: web.Request) -> web.Response:
    if request.content_type != "application/x-www-form-urlencoded":
        raise web.HTTPUnsupportedMediaType
    try:
        fields = await request.post()
    except (LookupError, ValueError):  # an unknown charset, or text that is not in it
        raise web.HTTPBadRequest from None
    login, destination = request.app[LOGIN], str(fields.get("destination", ""))
    if not re.fullmatch(r"/[a-z]*(\?[!-~]*)?", destination):  # only a page of the UI's
        destination = "/"
    try:
        login.access.require(Role.CLIENT, f"Bearer {fields.get('token', '')!s}", "the UI")
    except UnauthenticatedError:
        return form(request, destination, refused=True)
    response = web.Response(status=303, headers={"Location": destination})
    # Lax lets a link from a chat or a ticket open signed in. No GET changes anything.
    secure = request.secure or request.headers.get("Origin", "").startswith("https:")  # as behind a TLS proxy
    response.set_cookie(
        login.cookie_name, login.new_cookie(), max_age=SIGNED_IN_SECONDS, httponly=True, samesite="Lax", secure=secure
    )
    return response


async def sign_out(request: web.Request) -> web.Response:
    response = web.Response(status=303, headers={"Location": "/"})
    response.del_cookie(request.app[LOGIN].cookie_name)
    return response
