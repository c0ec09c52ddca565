"""A stand-in for the HTTP server of vLLM 0.36. tests/engines/stock runs the same tests on it and on the real one."""

import asyncio
import base64
import io
import json
import zlib
from contextlib import asynccontextmanager
from pathlib import Path

import numpy as np
from aiohttp import web

from tests.support.stock_sampling import draw, log_softmax, reshaped, stop_tokens, version_spans

VOCABULARY = 40  # it samples only these
LAYERS = 3  # the first has no experts


def _logits(weights, position):
    return np.random.default_rng([zlib.crc32(weights.encode()), position]).normal(size=VOCABULARY)


def logprobs(weights, position):
    """[VOCABULARY]: the distribution of the token at `position`."""
    return log_softmax(_logits(weights, position))


def experts(position):
    """[LAYERS, 2], as vLLM has them."""
    return [[0, 0], *([(position + layer) % 4, (position + layer + 1) % 4] for layer in range(1, LAYERS))]


class Canned:
    """A `forward` that needs no weights. Its logits depend on the folder's name and the position."""

    end_tokens = ()
    is_greedy = False

    def logits(self, weights, token_ids):
        return _logits(weights, len(token_ids))

    def experts(self, _weights, token_ids):
        return [*map(experts, range(len(token_ids)))]


def _survivors(ranked, logits, params):
    """vLLM applies min-p, then top-k, then top-p."""
    weights = np.exp(logits[ranked] - logits.max())
    weights = weights[weights >= params.get("min_p", 0)][: max(params.get("top_k", 0), 0) or None]
    return ranked[: np.count_nonzero(weights.cumsum() - weights <= params.get("top_p", 1) * weights.sum() * (1 + 1e-9))]


def _error(status, message):
    return web.json_response({"error": {"message": message, "code": status}}, status=status)


class StandIn:
    def __init__(
        self,
        model,
        *,
        logprobs_mode="raw_logprobs",
        max_logprobs=129,
        routed_experts=False,
        without=(),
        context=64,
        forward=None,
    ):
        self.release = "0.36.0"
        self.forward = forward or Canned()
        self.settings = {
            "model_config": {
                "model": model,
                "max_model_len": context,
                "logprobs_mode": logprobs_mode,
                "max_logprobs": max_logprobs,
                "return_sampling_mask": False,
                "enable_sleep_mode": True,
            },
            "scheduler_config": {"max_num_seqs": 8},
            "aux_output_config": {"enable_return_routed_experts": routed_experts},
        }
        self.without = without  # routes
        self.broken = set()  # folders that fail to load
        self.weights, self.version, self.pause_mode = model, "default", None
        self.stale_cache = False
        self.released = set()  # the tags of the memory that is free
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
            web.get("/is_sleeping", answer(lambda: {"is_sleeping": bool(self.released or self.pause_mode)})),
            web.post("/sleep", self._sleep),
            web.post("/wake_up", self._wake),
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
        params, prompt = body["sampling_params"], body["token_ids"]
        versions, row_weights, finish = [], [], None
        while not finish:
            while name not in self.aborted and (self.pause_mode == "keep" or len(tokens) == self.hold_at):
                await asyncio.sleep(0.005)
            choice = {"token_ids": [], "logprobs": {"content": []}, "routed_experts": None, "weight_versions": None}
            if name in self.aborted:
                finish = "abort"
            else:
                row_weights += [self.weights] * (len(prompt) + len(tokens) - len(row_weights))
                row = self._sample(params, prompt, tokens)
                tokens.append(row["token_id"])
                versions.append(self.version)
                choice |= {"token_ids": tokens[-1:], "logprobs": {"content": [row]}}
                finish = "length" if len(tokens) == params["max_tokens"] else None
                finish = "stop" if tokens[-1] in stop_tokens(self.forward, params) else finish
            if finish:
                choice["weight_versions"] = version_spans(versions)
                if tokens and self.settings["aux_output_config"]["enable_return_routed_experts"]:
                    choice["routed_experts"] = self._experts(params, [*prompt, *tokens[:-1]], row_weights)
            yield {"usage": None, "choices": [choice | {"finish_reason": finish} | dict.fromkeys(self.left_out)]}
        yield {"choices": [], "usage": {"prompt_tokens_details": {"cached_tokens": 2}}}

    def _experts(self, params, consumed, row_weights):
        under = {weights: self.forward.experts(weights, consumed) for weights in set(row_weights)}
        rows = np.array([under[weights][position] for position, weights in enumerate(row_weights)], np.uint8)
        np.save(file := io.BytesIO(), rows[params.get("routed_experts_prompt_start", 0) :])
        return base64.b64encode(file.getvalue()).decode()

    def _sample(self, params, prompt, tokens):
        assert not self.released
        raw = self.forward.logits("stale" if self.stale_cache else self.weights, [*prompt, *tokens])
        banned = {*range(len(raw))} - {*params["allowed_token_ids"]} if params.get("allowed_token_ids") else set()
        banned |= stop_tokens(self.forward, params) if len(tokens) < params.get("min_tokens", 0) else set()
        logits = reshaped(raw, params, tokens, banned)
        ranked = np.argsort(-logits, kind="stable")
        survivors = _survivors(ranked, logits, params) if params["temperature"] else ranked[:1]
        token = draw(self.forward, survivors, logits, params.get("seed", 0), len(prompt) + len(tokens))
        if params["temperature"]:
            logits[np.setdiff1d(ranked, survivors)] = -np.inf
        values = log_softmax(raw if self.settings["model_config"]["logprobs_mode"] == "raw_logprobs" else logits)
        asked = params.get("logprob_token_ids") or np.argsort(-values)[: params["logprobs"]].tolist()
        listed = dict.fromkeys([token, *asked])
        entries = [{"token_id": each, "logprob": max(float(values[each]), -9999.0)} for each in listed]
        return {**entries[0], "rank": int((values >= values[token]).sum()), "top_logprobs": entries}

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

    async def _sleep(self, request):
        await self._pause(request)
        self.released = {"weights", "kv_cache"}
        return web.json_response({"status": "sleeping"})

    async def _wake(self, request):
        self.released -= {*request.query.getall("tags", self.released)}
        if not self.released:
            self.pause_mode = None
        return web.json_response({"status": "sleeping" if self.released else "awake"})

    async def _reset(self, request):
        if self.running and self.pause_mode != "keep" and request.query.get("reset_running_requests") == "true":
            return _error(500, "a step was in flight")  # the real engine may die of this
        success = not self.running or request.query.get("reset_running_requests") == "true"
        self.stale_cache &= not success
        return web.json_response({"success": success})

    async def _reload(self, request):
        assert "weights" not in self.released
        folder = (await request.json())["kwargs"]["weights_path"]
        loads = folder not in self.broken and any(Path(folder).glob("*.safetensors"))
        self.weights, self.stale_cache = folder if loads else "half loaded", True
        return web.json_response({"results": [None]}) if loads else _error(500, f"cannot load {folder}")

    async def _rename(self, request):
        self.version = (await request.json())["new_version"]
        return web.json_response({"success": True, "new_version": self.version})
