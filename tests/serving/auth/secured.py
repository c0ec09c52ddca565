"""What the tests' services are secured with."""

from dataclasses import asdict
from functools import cache
from typing import NamedTuple

import aiohttp

from rolltap._wire.tls import client_context
from tests.support.services import run

CLIENT, ADMIN, WRONG = "canary-client-token", "canary-admin-token", "canary-wrong-token"
# Services listen on 127.0.0.1, which their certificates do not name, as with pods.
NAME = "rolltap.test"


_context = cache(client_context)


def flags(access):
    return [f"--{name.replace('_', '-')}={value}" for name, value in asdict(access).items() if value]


class Answer(NamedTuple):
    status: int
    headers: dict
    text: str


def fetch(address, tls, route, token=None, headers=(), **options):
    async def send():
        method, path = route.split()
        sent = {**({"Authorization": f"Bearer {token}"} if token else {}), **dict(headers)}
        secure = {"ssl": _context(tls), "server_hostname": tls.server_name} if tls else {}
        url = f"http{'s' if tls else ''}://{address}{path}"
        async with aiohttp.ClientSession() as http, http.request(method, url, headers=sent, **secure, **options) as got:
            return Answer(got.status, dict(got.headers), await got.text())

    return run(send())
