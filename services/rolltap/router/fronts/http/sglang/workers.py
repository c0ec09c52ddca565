"""sgl-router's worker routes, in both their current and older forms. Trainers call them as engines start and stop."""

import asyncio
import uuid

from aiohttp import web

from rolltap._wire.errors import error, unsupported
from rolltap.router.control.membership import Membership
from rolltap.router.fleet.addresses import normal_url
from rolltap.router.fronts.http.bodies import Json, Strict, json_response, read_body
from rolltap.router.fronts.http.queries import Query, read_query
from rolltap.router.fronts.http.services import MODEL_SEGMENT, SERVICES, models_at
from rolltap.v1.fleet_pb2 import WORKER_STATE_DOWN, WORKER_STATE_PAUSED, WORKER_STATE_SERVING, WorkerState, WorkerStatus


class AddBody(Strict):
    url: str
    worker_type: str = "regular"
    bootstrap_port: int | None = None  # sent only for a worker of the type "prefill"


class _Listing(Query):
    all: bool = False


async def add_worker(http: web.Request) -> web.Response:
    body = await read_body(http, AddBody)
    if body.worker_type != "regular":
        raise unsupported("worker_type", f'only "regular" workers are served, not {body.worker_type[:64]!r}')
    if body.bootstrap_port is not None:
        raise unsupported("bootstrap_port", "it is for prefill workers, which are not served")
    return json_response(_describe(await _add(http, body.url)), 202)


async def list_workers(http: web.Request) -> web.Response:
    return json_response({"workers": [_describe(status) for status in await _listed(http)]})


async def remove_worker(http: web.Request) -> web.Response:
    name = http.match_info["worker"]
    url = normal_url(name)
    for status in await _statuses(http):
        if status.url == url or _id(status.url) == name:
            await _membership(http).remove(status.url)
            return json_response({"id": _id(status.url), "url": status.url}, 202)
    raise error("NOT_FOUND", f"the fleet has no worker {name[:300]!r}")


async def add_url(http: web.Request) -> web.Response:
    await _add(http, http.query.get("url", ""))
    return json_response({"status": "success"})


async def remove_url(http: web.Request) -> web.Response:
    await _membership(http).remove(http.query.get("url", ""))
    return json_response({"status": "success"})


async def list_urls(http: web.Request) -> web.Response:
    return json_response({"urls": [status.url for status in await _listed(http)]})


async def _add(http: web.Request, url: str) -> WorkerStatus:
    return await http.app[SERVICES].catalog.add_worker(http.match_info.get(MODEL_SEGMENT, ""), url)


def _membership(http: web.Request) -> Membership:
    return models_at(http).default.membership


async def _listed(http: web.Request) -> list[WorkerStatus]:
    """Miles and slime post an abort to every URL that is listed, with no token, and Miles raises if one fails.

    So the list begins with the router, whose abort reaches its queue and every kind of worker. The SGLang servers that
    can take that abort follow, because trainers also look up a server's id here to remove it.
    """
    if (await read_query(http, _Listing)).all:
        return await _statuses(http)
    fleet = models_at(http).default
    workers, _ = await fleet.membership.workers()
    servers = [each for _, each in sorted(workers.items()) if each.engine.kind == "sglang" and not each.problem]
    if fleet.config.engine_token:
        servers = []
    await asyncio.gather(*map(fleet.members.check, servers))  # one may have died since its last check
    router = WorkerStatus(
        url=f"{http.scheme}://{http.host}{http.rel_url.raw_path.rpartition('/')[0]}",
        state=WORKER_STATE_PAUSED if fleet.placement.pause.paused else WORKER_STATE_SERVING,
        load=sum(each.load for each in workers.values()),
    )
    return [router, *(each.status() for each in servers if not each.problem)]


async def _statuses(http: web.Request) -> list[WorkerStatus]:
    workers, _ = await _membership(http).workers()
    return [worker.status() for _, worker in sorted(workers.items())]


def _describe(status: WorkerStatus) -> Json:
    return {
        "id": _id(status.url),
        "url": status.url,
        "worker_type": "regular",
        "is_healthy": status.state != WORKER_STATE_DOWN,
        "state": WorkerState.Name(status.state).removeprefix("WORKER_STATE_").lower(),
        "load": status.load,
    }


def _id(url: str) -> str:
    """Derives a worker's id from its URL, so that every replica of the router gives the same id."""
    return str(uuid.uuid5(uuid.NAMESPACE_URL, url))
