"""The UI's routes. Names and ids go in the query, since they may hold any character, or be "..", or be empty."""

from pathlib import Path

from aiohttp import web

from rolltap import page
from rolltap.serving.http.connections import CONNECTIONS
from rolltap.web import login
from rolltap.web.views import curves, group, request, runs, search, session, step


async def _health(http: web.Request) -> web.Response:
    stopping = http.app[CONNECTIONS].stopping
    return web.json_response({"status": "stopping" if stopping else "ok"}, status=503 if stopping else 200)


ROUTES = (
    web.get("/", runs.runs_page),
    web.get("/runs.json", runs.names),
    web.get("/run", curves.run_page),
    web.get("/curves.json", curves.curves),
    web.get("/step", step.step_page),
    web.get("/group", group.group_page),
    web.get("/session", session.session_page),
    web.get("/request", request.request_page),
    web.get("/search", search.search_page),
    web.get("/measures.json", search.names),
    web.post("/login", login.sign_in),
    web.post("/logout", login.sign_out),
    web.get("/health", _health),
    web.static("/assets/page", Path(page.__file__).with_name("assets")),
    web.static("/assets", Path(__file__).with_name("assets")),
)
