"""A stand-in for SGLang's HTTP server, written from the source of 1.0.1.

An `old` one has the earlier info routes and no /ready, and ignores flat forms, masks, the experts' start and spans.
"""

import asyncio
import base64
from contextlib import asynccontextmanager

import numpy as np
import orjson
from aiohttp import web

from tests.support.models import VOCAB_SIZE

LAYERS, K = 3, 2
MAX_REQ_LEN = 100
GROWING = (
    "output_token_logprobs",
    "output_top_logprobs",
    "output_token_sampling_mask",
    "output_token_sampling_logprobs",
)


def token_at(position):
    return 3 + position * 7 % 300


def step(position, k):
    """The distribution that samples `position`: the top k, whose last is impossible, and the mask."""
    token = token_at(position)
    top = [(-(position + rank) / 8, (token + rank) % VOCAB_SIZE) for rank in range(k - 1)] + [(-np.inf, 5)]
    mask = [(-(position + rank) / 16, token + rank) for rank in range(position % 3 + 1)]
    return token, top, mask


def passes(count, base):
    """Layer 0 chooses nothing, so its buffer keeps its zeros."""
    rows = np.arange(base, base + count * LAYERS * K, dtype=np.int32).reshape(count, LAYERS, K)
    rows[:, 0] = 0
    return rows


def packed(values, dtype):
    return base64.b64encode(np.array(values, dtype).tobytes()).decode()


def flat(key, values, dtype):
    return {f"{key}_b64": packed(values, dtype), f"{key}_b64_dtype": dtype}


def reply(body, status=200):
    return web.Response(body=orjson.dumps(body), status=status, content_type="application/json")  # -inf becomes null


class FakeSglang:
    def __init__(self, model, *, old=False, incremental=False, **launch):
        self.old, self.incremental = old, incremental
        self.launch = {
            "model_path": model,
            "tokenizer_path": model,
            "version": "0.5.2" if old else "1.0.1",
            "enable_return_routed_experts": True,
            "enable_return_indexer_topk": True,
            "internal_states": [{"effective_max_running_requests_per_dp": 24}] * 2,
            **({"context_length": MAX_REQ_LEN} if old else {"max_req_len": MAX_REQ_LEN}),
            **launch,
        }
        self.model_path, self.version = model, "default"
        self.pause = None  # the mode
        self.hold_at = None  # rollouts stand still when they have this many tokens
        self.running = {}  # rid: the version of each token so far
        self.aborted = set()
        self.bodies, self.paths = [], []
        self.cached_versions = set()
        self.refuse = None  # a status
        self.tamper = lambda meta: None

    @asynccontextmanager
    async def listening(self, tls=None, middlewares=()):
        app = web.Application(middlewares=middlewares)
        app.router.add_route("*", "/{route}", self._route)
        runner = web.AppRunner(app, shutdown_timeout=0.05)
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", 0, ssl_context=tls).start()
        self.url = f"http{'s' if tls else ''}://127.0.0.1:{runner.addresses[0][1]}"
        try:
            yield self
        finally:
            await runner.cleanup()

    async def _route(self, request):
        route, prefix = request.match_info["route"], "get_" if self.old else ""
        body = await request.json() if request.can_read_body else None
        self.paths.append(route)
        if route == "generate":
            return await self._generate(request, body)
        if route == f"{prefix}model_info":
            return reply({"model_path": self.model_path, "weight_version": self.version})
        if route == f"{prefix}server_info":
            return reply(self.launch | ({"model_path": self.model_path} if self.old else {}))
        if route == "health" or (route == "ready" and not self.old):
            return web.Response(status=503 if self.pause else 200)
        if route == "abort_request":
            self.aborted |= {body["rid"], *(rid for rid in self.running if rid.startswith(body["rid"]))}
        elif route == "pause_generation":
            self.pause = body["mode"]
            if self.pause == "abort":
                self.aborted |= set(self.running)
        elif route == "continue_generation":
            self.pause = None
        elif route == "flush_cache":
            return web.Response(text="Cache flushed.") if self._flush() else web.Response(status=400, text="Failed.")
        elif route == "update_weights_from_disk":
            if "missing" in body["model_path"]:
                return reply({"success": False, "message": "Failed to get weights iterator"}, 400)
            self.model_path = body["model_path"]
            self.version = self.version if self.old else body["weight_version"]
            if not self._flush():
                return reply({"success": False, "message": "the cache was not flushed"}, 400)
        elif route == "update_weight_version":
            self.version = body["new_version"]
            if body.get("abort_all_requests", True):
                self.aborted |= set(self.running)
        else:
            return reply({"detail": "Not Found"}, 404)
        return web.Response()

    def _flush(self):
        if self.running and self.pause != "retract":
            return False
        self.cached_versions.clear()
        return True

    async def _generate(self, request, body):
        self.bodies.append(body)
        if self.refuse:
            return reply({"error": {"message": "not today"}}, self.refuse)
        rid, room = body["rid"], MAX_REQ_LEN - len(body["input_ids"])
        wanted = body["sampling_params"].get("max_new_tokens", 128) or room
        if wanted > room or (body["stream"] and any(key.startswith("return_flat") for key in body)):
            return reply({"error": {"message": "too long, or flat in a stream"}}, 400)
        while self.pause:
            await asyncio.sleep(0.002)
        versions = self.running[rid] = []
        stream = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        try:
            if body["stream"]:
                await stream.prepare(request)
            while True:
                while (self.pause or len(versions) == self.hold_at) and rid not in self.aborted:
                    await asyncio.sleep(0.002)
                sent, finish = len(versions), {"type": "abort", "message": "Aborted", "status_code": None}
                if rid not in self.aborted:
                    versions += [self.version] * min(2, wanted - sent)
                    self.cached_versions.add(self.version)
                    finish = {"type": "length", "length": wanted} if len(versions) == wanted else None
                # The echo of an abort repeats every row, even in an incremental stream.
                cut = sent if body["stream"] and self.incremental and rid not in self.aborted else 0
                out = self._output(body, versions, finish, cut)
                if body["stream"]:
                    await stream.write(b"data: " + orjson.dumps(out) + b"\n\n" + b"data: [DONE]\n\n" * bool(finish))
                if finish:
                    return stream if body["stream"] else reply(out)
        except ConnectionError:
            return stream
        finally:
            del self.running[rid]

    def _output(self, body, versions, finish, cut):
        prompt, count, k = len(body["input_ids"]), len(versions), body.get("top_logprobs_num", 0)
        steps = [step(position, k) for position in range(prompt, prompt + count)]
        meta = {
            "finish_reason": finish,
            "completion_tokens": count,
            "cached_tokens": 1,
            "weight_version": self.version,
            "output_token_logprobs": [[-token / 4, token, None] for token, _, _ in steps],
        }
        tops, masks = [top for _, top, _ in steps], [mask for _, _, mask in steps]
        if body.get("return_flat_raw_top_logprobs_b64") and not self.old:
            meta |= flat("output_top_logprobs_val_flat", [[pair[0] for pair in top] for top in tops], "float32")
            meta |= flat("output_top_logprobs_idx_flat", [[pair[1] for pair in top] for top in tops], "int32")
            meta |= {"output_top_logprobs_shape": [count, k], "output_top_logprobs_null_prefix": 0}
        elif k:
            meta["output_top_logprobs"] = [[[*pair, None] for pair in top] for top in tops]
        if body.get("return_sampling_mask") and not self.old:
            ids, support = [[pair[1] for pair in mask] for mask in masks], body["sampling_logprobs_mode"] == "support"
            values = [[pair[0] for pair in mask] if support else mask[0][0] for mask in masks]
            if body.get("return_flat_raw_sampling_mask_b64"):
                meta |= flat("output_token_sampling_mask_flat", np.hstack([[], *ids]), "int32")
                meta |= flat("output_token_sampling_mask_row_lengths", [len(row) for row in ids], "int32")
                meta |= flat("output_token_sampling_logprobs_flat", np.hstack([[], *values]), "float32")
            else:
                meta |= {"output_token_sampling_mask": ids, "output_token_sampling_logprobs": values}
        if finish and body.get("return_routed_experts"):
            start = 0 if self.old else body["routed_experts_start_len"]
            meta["routed_experts"] = packed(passes(prompt + count - 1, 0)[start:], "int32")
        if finish and body.get("return_indexer_topk"):
            meta["indexer_topk"] = packed(passes(prompt + count - 1, 1000), "int32")
        if finish and not self.old:
            meta["weight_versions"] = [
                {"version": name, "start": versions.index(name), "end": versions.index(name) + versions.count(name)}
                for name in dict.fromkeys(versions)
            ]
        meta |= {key: meta[key][cut:] for key in GROWING if key in meta}
        self.tamper(meta)
        return {"text": "", "output_ids": [token for token, _, _ in steps][cut:], "meta_info": meta}
