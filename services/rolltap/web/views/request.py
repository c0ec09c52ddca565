"""One request: the page of `rolltap show`, with links to its run, step, group and session."""

import functools
import re
from collections.abc import Sequence

from aiohttp import web

from rolltap.client import RequestRecord, TelemetryClient
from rolltap.page import document
from rolltap.page.source import Source
from rolltap.serving.process.startup import StartupError
from rolltap.web.addresses import Address, link
from rolltap.web.config import ModelTokens
from rolltap.web.problems import bad_address
from rolltap.web.scope import Scope
from rolltap.web.store import STORE

_WINDOW_OPTIONS = "start= and end= in the address"


async def request_page(request: web.Request) -> web.Response:
    address, store = Address(request, "id start end"), request.app[STORE]
    html = await store.read(functools.partial(_page, address, store.tokens))
    # The page has a policy of its own, which names its script by a hash. Only a header can forbid frames.
    headers = {"Content-Security-Policy": "frame-ancestors 'none'"}
    return web.Response(text=html, content_type="text/html", headers=headers)


def _page(address: Address, tokens: ModelTokens | None, client: TelemetryClient) -> str:
    record = client.request(address.required("id"))
    try:
        window = document.choose_window(record, address.integer("start", 0), address.integer("end", 1), _WINDOW_OPTIONS)
    except StartupError as failure:
        raise bad_address(f"{str(failure).capitalize()}.") from None
    source = Source(client, window, deadline=0, window_options=_WINDOW_OPTIONS)
    data = document.gather(source, record, _token_bytes(record, tokens), None)
    neighbours = []
    if window.start:
        neighbours.append(("← Earlier positions", address.but(start=None, end=window.start)))
    if window.stop < len(record.all_token_ids):
        neighbours.append(("Later positions →", address.but(start=window.stop, end=None)))
    search = link("/search", run=record.labels.get("run", ""))
    return document.render(data | {"links": {"trail": _trail(record), "neighbours": neighbours, "search": search}})


def _token_bytes(record: RequestRecord, tokens: ModelTokens | None) -> Sequence[bytes] | None:
    """The tokenizer of --model, if it agrees with the record's text or, for a record with none, with its model."""
    if tokens is None:
        return None
    if not record.token_bytes:
        return tokens.token_bytes if record.model == tokens.model else None
    pairs = zip(record.all_token_ids.tolist(), record.token_bytes, strict=True)
    table = tokens.token_bytes
    return table if all(0 <= each < len(table) and table[each] == text for each, text in pairs) else None


def _trail(record: RequestRecord) -> list[tuple[str, str]]:
    step = record.labels.get("step", "")
    scope = Scope(record.labels.get("run", ""), int(step) if re.fullmatch(r"-?[0-9]{1,18}", step) else None)
    trail = [(scope.run_title, link("/run", run=scope.run)), (scope.step_title, scope.link("/step"))]
    if record.session_id:
        trail.append(("Session", link("/session", id=record.session_id, turn=record.request_id)))
    elif not record.scored:
        trail.append(("Group", scope.link("/group", id=record.group_id or record.request_id)))
    return trail
