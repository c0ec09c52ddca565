"""A stand-in for vLLM 0.32's token and control routes, after its source and its recorded exchanges."""

import asyncio
import base64
import io
import json
import zlib
from contextlib import asynccontextmanager
from itertools import groupby

import numpy as np
from aiohttp import web

VOCABULARY = 40  # it samples only these
LAYERS = 3  # the first has no experts


def logprobs(weights, position):
    """[VOCABULARY]: the distribution of the token at `position`."""
    logits = np.random.default_rng([zlib.crc32(weights.encode()), position]).normal(size=VOCABULARY)
    return (logits - np.logaddexp.reduce(logits)).astype(np.float32)


def experts(position):
    """[LAYERS, 2], as vLLM has them."""
    return [[0, 0], *([(position + layer) % 4, (position + layer + 1) % 4] for layer in range(1, LAYERS))]


def _error(status, message):
    return web.json_response({"error": {"message": message, "code": status}}, status=status)


class StandIn:
    def __init__(self, model, *, logprobs_mode="raw_logprobs", max_logprobs=129, routed_experts=False, without=()):
        self.release = "0.32.0"
        self.settings = {
            "model_config": {
                "model": model,
                "max_model_len": 64,
                "logprobs_mode": logprobs_mode,
                "max_logprobs": max_logprobs,
                "return_sampling_mask": False,
            },
            "scheduler_config": {"max_num_seqs": 8},
            "aux_output_config": {"enable_return_routed_experts": routed_experts},
        }
        self.without = without  # routes
        self.folders = {model}  # those that load
        self.weights, self.version, self.pause_mode = model, "default", None
        self.stale_cache = False
        self.hold_at = None  # rollouts stand still after this many tokens
        self.recorded = None  # events to send instead of sampling
        self.left_out = ()  # keys of a choice
        self.bodies, self.running, self.aborted = [], {}, set()

    @asynccontextmanager
    async def serve(self):
        def answer(make):
            async def handle(_request):
                return web.json_response(make())

            return handle

        routes = [
            web.get("/health", answer(dict)),
            web.get("/version", answer(lambda: {"version": self.release})),
            web.get("/server_info", answer(lambda: {"vllm_config": self.settings})),
            web.get("/is_paused", answer(lambda: {"is_paused": self.pause_mode is not None})),
            web.get("/weight_info", answer(lambda: {"weight_version": self.version})),
            web.post("/inference/v1/generate", self._generate),
            web.post("/abort_requests", self._abort),
            web.post("/pause", self._pause),
            web.post("/resume", self._resume),
            web.post("/reset_prefix_cache", self._reset),
            web.post("/collective_rpc", self._reload),
            web.post("/update_weight_version", self._rename),
        ]
        app = web.Application()
        app.add_routes(route for route in routes if route.path not in self.without)
        runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.1)
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        self.url = f"http://127.0.0.1:{runner.addresses[0][1]}"
        try:
            yield self
        finally:
            await runner.cleanup()

    async def _generate(self, request):
        body = await request.json()
        self.bodies.append(body)
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        name = f"generate-tokens-{body['request_id']}"
        tokens = self.running[name] = []
        try:
            if self.recorded is None:
                async for event in self._events(name, body, tokens):
                    await response.write(f"data: {json.dumps(event)}\n\n".encode())
            for event in self.recorded or ():
                await response.write(f"data: {json.dumps(event)}\n\n".encode())
            await response.write(b"data: [DONE]\n\n")
        finally:
            del self.running[name]
        return response

    async def _events(self, name, body, tokens):
        params, start = body["sampling_params"], len(body["token_ids"])
        versions, finish = [], None
        while not finish:
            while name not in self.aborted and (self.pause_mode == "keep" or len(tokens) == self.hold_at):
                await asyncio.sleep(0.005)
            choice = {"token_ids": [], "logprobs": {"content": []}, "routed_experts": None, "weight_versions": None}
            if name in self.aborted:
                finish = "abort"
            else:
                row = self._sample(params, start + len(tokens))
                tokens.append(row["token_id"])
                versions.append(self.version)
                choice |= {"token_ids": tokens[-1:], "logprobs": {"content": [row]}}
                finish = "length" if len(tokens) == params["max_tokens"] else None
            if finish:
                choice["weight_versions"], end = [], 0
                for version, run in groupby(versions):
                    choice["weight_versions"].append(
                        {"version": version, "start": end, "end": (end := end + len([*run]))}
                    )
                if tokens and self.settings["aux_output_config"]["enable_return_routed_experts"]:
                    positions = range(params.get("routed_experts_prompt_start", 0), start + len(tokens) - 1)
                    np.save(file := io.BytesIO(), np.array([*map(experts, positions)], np.uint8).reshape(-1, LAYERS, 2))
                    choice["routed_experts"] = base64.b64encode(file.getvalue()).decode()
            yield {"usage": None, "choices": [choice | {"finish_reason": finish} | dict.fromkeys(self.left_out)]}
        yield {"choices": [], "usage": {"prompt_tokens_details": {"cached_tokens": 2}}}

    def _sample(self, params, position):
        values = logprobs("stale" if self.stale_cache else self.weights, position)
        ranked = np.argsort(-values).tolist()
        noise = np.random.default_rng([params.get("seed", 0), position])
        token = int(noise.integers(VOCABULARY)) if params["temperature"] else ranked[0]
        listed = [*dict.fromkeys([token, *ranked])][: max(params["logprobs"], 1)]
        entries = [{"token_id": each, "logprob": float(values[each])} for each in listed]
        return {**entries[0], "top_logprobs": entries}

    async def _abort(self, request):
        self.aborted |= set((await request.json())["request_ids"]) & self.running.keys()
        return web.json_response({"status": "aborted"})

    async def _pause(self, request):
        self.pause_mode = request.query.get("mode", "abort")
        if self.pause_mode == "abort":
            self.aborted |= self.running.keys()
        while self.pause_mode == "wait" and self.running:
            await asyncio.sleep(0.005)
        return web.json_response({"status": "paused"})

    async def _resume(self, _request):
        self.pause_mode = None
        return web.json_response({"status": "resumed"})

    async def _reset(self, request):
        success = not self.running or request.query.get("reset_running_requests") == "true"
        self.stale_cache &= not success
        return web.json_response({"success": success})

    async def _reload(self, request):
        folder = (await request.json())["kwargs"]["weights_path"]
        self.weights, self.stale_cache = folder if folder in self.folders else "half loaded", True
        return web.json_response({"results": [None]}) if folder in self.folders else _error(500, f"no {folder}")

    async def _rename(self, request):
        self.version = (await request.json())["new_version"]
        return web.json_response({"success": True, "new_version": self.version})
