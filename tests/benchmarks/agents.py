"""A coding agent and its canned model, for the benchmarks of sessions.

The agent has a system prompt and six tools, and resends its whole history with each turn. In every turn the model
reasons and calls a tool in about 130 tokens, and the tool's result adds about 150. The model has the shape of
Qwen3-30B-A3B (48 layers, 8 of 128 experts), Qwen3's chat template and SmolLM2's tokenizer. Sessions keep the experts
and 128 candidates, which come to about 0.55 MB a turn.
"""

import asyncio
import itertools
import json
import tempfile
from contextlib import asynccontextmanager, contextmanager
from importlib.metadata import distribution

import aiohttp
import numpy as np
import orjson
import uvloop
from tokenizers import Tokenizer

from rolltap._wire.chunks import STOP, Chunk
from rolltap._wire.codec.worker_steps import pack_step
from rolltap.client import AsyncClient
from rolltap.v1 import worker_pb2
from tests.benchmarks.canned import spare_no_memory
from tests.benchmarks.grpc_worker import BareWorker
from tests.benchmarks.peers import EOS, MODEL, VOCAB_SIZE
from tests.support.services import process
from tests.support.stand_in_workers import capabilities, check_answer

LAYERS, EXPERTS, K = 48, 8, 128

_SYSTEM = "You are a careful engineer. Read the code before you change it, and run the tests after each change. " * 12
_TOOLS = [
    {
        "type": "function",
        "function": {
            "name": name,
            "description": f"Use it to {name} a file of the repository. It returns the lines that it touched.",
            "parameters": {
                "type": "object",
                "properties": {
                    "path": {"type": "string", "description": "The file, from the repository's root"},
                    "line": {"type": "integer", "description": "Where to begin"},
                },
                "required": ["path"],
            },
        },
    }
    for name in ("read", "search", "edit", "format", "test", "delete")
]
_REASONING = "The failure is in the parser, so I should read the next part of it before I change anything. " * 4
_RESULT = "    if token.kind == 'name': return self.read_name(token, depth + 1)\n" * 6
_serial = itertools.count()


class AgentModel(BareWorker):
    """A worker that answers at once. Its replies differ in the arguments of their call."""

    def __init__(self):
        random, tokenizer = np.random.default_rng(0), Tokenizer.from_pretrained(MODEL)
        calls = (json.dumps({"name": "read", "arguments": {"path": "parser.py", "line": n}}) for n in range(100, 197))
        texts = [f"<think>\n{_REASONING}\n</think>\n\n<tool_call>\n{call}\n</tool_call><|im_end|>" for call in calls]
        self._replies = itertools.cycle([np.array(each.ids, np.int32) for each in tokenizer.encode_batch(texts)])
        self._top_ids = random.integers(0, VOCAB_SIZE, (256, K), np.int32)
        self._top_logprobs = -random.random((256, K), np.float32)
        self._experts = random.integers(0, 128, (4096, LAYERS, EXPERTS), np.int32)

    async def describe(self, request, context):
        sizes = {"vocab_size": VOCAB_SIZE, "context_length": 1 << 20, "layer_count": LAYERS}
        return worker_pb2.DescribeResponse(
            model={"name": MODEL, "eos_token_ids": [EOS], **sizes},
            capabilities=capabilities(max_running=256, max_top_logprobs=K, experts_per_token=EXPERTS),
        )

    async def serve(self, requests, context):
        async for request in requests:
            for submission in request.submissions:
                yield pack_step([Chunk(each.key, self._arrays(submission), STOP) for each in submission.rollouts])
            if request.check:
                yield check_answer(request, await self.describe(None, context))

    def _arrays(self, submission):
        token_ids = next(self._replies)
        count = len(token_ids)
        passes = submission.prompt_token_ids.shape[0] + count - 1 - submission.outputs.routed_experts_start
        return {
            "token_ids": token_ids,
            "logprobs": self._top_logprobs[:count, 0],
            "top_token_ids": self._top_ids[:count],
            "top_logprobs": self._top_logprobs[:count],
            "routed_experts": self._experts[:passes],
        }


class Agent:
    def __init__(self, session, http):
        self.session = session
        self.messages = [{"role": "system", "content": _SYSTEM}, {"role": "user", "content": "Mend the parser."}]
        self._http = http

    async def over_grpc(self):
        return (await self.session.chat(self.messages, tools=_TOOLS)).message

    async def over_http(self):
        body = orjson.dumps({"model": "default", "messages": self.messages, "tools": _TOOLS})
        async with self._http.post(f"/sessions/{self.session.id}/v1/chat/completions", data=body) as response:
            return orjson.loads(await response.read())["choices"][0]["message"]

    async def go_on(self, turns, front=over_grpc):
        for _ in range(turns):
            reply = await front(self)
            self.messages += [reply, _result(reply)]

    async def branch(self, turns, front=over_grpc):
        """Takes its next turn many times, each after a new result of the last call."""
        for _ in range(turns):
            self.messages[-1] = _result(self.messages[-2])
            await front(self)

    async def sample(self):
        """Checks that its turns were joined into one, with every row."""
        [sample] = await self.session.samples()
        length = len(sample.token_ids)
        assert len(sample.turns) == len(self.messages) // 2 - 1
        assert (sample.routed_experts.shape, sample.top_logprobs.shape) == ((length - 1, LAYERS, EXPERTS), (length, K))
        return sample


def _result(reply):
    [call] = reply["tool_calls"]
    return {"role": "tool", "tool_call_id": call["id"], "content": f"Result {next(_serial)}:\n{_RESULT}"}


class Agents:
    """A blocking view of agents that run at once. `pid` is the router's."""

    def __init__(self, run, pid, client, http):
        self.pid = pid
        self._run, self._client, self._http = run, client, http

    def start(self, count):
        sessions = self.each(range(count), lambda _: self._client.create_session(top_logprobs=K, routed_experts=True))
        return [Agent(session, self._http) for session in sessions]

    def each(self, agents, work, *arguments):
        async def together():
            return await asyncio.gather(*(work(agent, *arguments) for agent in agents))

        return self._run(together())

    def end(self, agents):
        self.each(agents, lambda agent: agent.session.delete())


@contextmanager
def agents():
    """Starts a router with its default store. The model and the agents share this process."""
    spare_no_memory()
    with asyncio.Runner(loop_factory=uvloop.new_event_loop) as runner:
        services = _services()
        entered = runner.run(services.__aenter__())
        try:
            yield Agents(runner.run, *entered)
        finally:
            runner.run(services.__aexit__(None, None, None))


@asynccontextmanager
async def _services():
    template = distribution("trl").locate_file("trl/chat_templates/qwen3.jinja")
    async with AgentModel().listening() as url:
        with tempfile.TemporaryDirectory() as folder:
            flags = ["--worker", url, "--chat-template", template, "--data-dir", folder]
            starting = process("router", *flags, "--http-port", 0)
            router = await asyncio.to_thread(starting.__enter__)
            try:
                async with AsyncClient(router.address) as client, aiohttp.ClientSession(http_url(router)) as http:
                    yield router.process.pid, client, http
            finally:
                await asyncio.to_thread(starting.__exit__, None, None, None)


def http_url(router):
    return f"http://{router.addresses['http']}"
