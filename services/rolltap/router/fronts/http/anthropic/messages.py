"""Anthropic's /v1/messages and /v1/messages/count_tokens, also under a session."""

from collections.abc import AsyncGenerator
from contextlib import aclosing

from aiohttp import web

from rolltap.router.fronts.http.anthropic.body import MessageBody, PromptBody
from rolltap.router.fronts.http.anthropic.errors import anthropic_error
from rolltap.router.fronts.http.anthropic.reply import Reply
from rolltap.router.fronts.http.anthropic.thinking import read_thinking
from rolltap.router.fronts.http.batches import failing_on_abort
from rolltap.router.fronts.http.bodies import Json, converted, json_response, read_body
from rolltap.router.fronts.http.events import send_events
from rolltap.router.fronts.http.sending import send_json
from rolltap.router.fronts.http.services import SERVICES, served
from rolltap.router.sessions.turn_prompt import prompt_length


async def create_message(http: web.Request) -> web.StreamResponse:
    body = await read_body(http, MessageBody)
    model = await served(http, body.model)
    conversation, request = await converted(lambda: body.conversation(model)), body.request(http)
    hides_thinking = read_thinking(body.thinking).display == "omitted"
    reply = Reply(model, body.model or model.name, request, hides_thinking=hides_thinking)
    batches = failing_on_abort(await http.app[SERVICES].converse(http, model, request, conversation))

    async def events() -> AsyncGenerator[list[Json], None]:
        async with aclosing(batches):
            async for batch in batches:
                yield [event for chunk in batch for event in reply.add(chunk)]

    if body.stream:
        return await send_events(http, events(), anthropic_error, named=True)
    async for _ in events():
        pass
    return await send_json(http, reply.message)


async def count_tokens(http: web.Request) -> web.StreamResponse:
    body = await read_body(http, PromptBody)
    model = await served(http, body.model)
    conversation = await converted(lambda: body.conversation(model))
    session_id = http.match_info.get("session")
    tree = None if session_id is None else await http.app[SERVICES].sessions.trees.load(session_id)
    return json_response({"input_tokens": await prompt_length(model, conversation, tree)})
