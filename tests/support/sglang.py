"""A stand-in for the HTTP server of SGLang 1.0.1. tests/engines/stock runs the same tests on it and on the real one."""

import asyncio
from contextlib import asynccontextmanager
from pathlib import Path

import orjson
from aiohttp import web

from tests.support.sglang_rollout import Canned, Rollout

CONTEXT = 100
ANY_KEY = object()  # an admin key that every caller passes for, so that a test's router needs no token
_PROMPT_MARGIN = 6
_ADMIN_ONLY = ("pause_generation", "continue_generation", "update_weights_from_disk", "update_weight_version")
_ADMIN_IF_KEYED = ("abort_request", "flush_cache")


def reply(body, status=200):
    return web.Response(body=orjson.dumps(body), status=status, content_type="application/json")


class FakeSglang:
    def __init__(self, model, *, incremental=False, context=CONTEXT, admin_key=ANY_KEY, forward=None, **launch):
        self.incremental, self.context, self.admin_key = incremental, context, admin_key
        self.forward = forward or Canned()
        self.launch = {
            "model_path": model,
            "version": "1.0.1",
            "enable_memory_saver": True,
            "enable_weights_cpu_backup": True,
            "admin_api_key": admin_key and "<redacted>",
            "enable_return_routed_experts": True,
            "enable_return_indexer_topk": True,
            "internal_states": [{"effective_max_running_requests_per_dp": 24}] * 2,
            "max_req_len": context,
            "max_req_input_len": context - _PROMPT_MARGIN,
            **launch,
        }
        self.model_path, self.version = model, "default"
        self.broken = set()  # folders that fail to load
        self.pause = None  # the mode
        self.released = set()  # the tags of the memory that is free
        self.hold_at = None  # rollouts stand still when they have this many tokens
        self.running = {}  # rid: the tokens so far
        self.aborted = set()  # the rid of every request that was ever aborted
        self.bodies, self.paths = [], []  # a batch adds a body for each of its prompts
        self.batches = []  # the rids of each
        self.cached_versions = set()
        self.refuse = None  # a status
        self.tamper = lambda meta: None
        self._to_abort, self._retracted = set(), set()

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
        route = request.match_info["route"]
        body = await request.json() if request.can_read_body else None
        self.paths.append(route)
        if (denial := self._denial(request, route)) is not None:
            return denial
        if route == "generate":
            return await self._generate(request, body)
        if route == "model_info":
            return reply({"model_path": self.model_path, "weight_version": self.version})
        if route == "server_info":
            return reply(self.launch)
        if route in ("health", "ready"):
            return web.Response(status=503 if self.pause else 200)
        if route == "flush_cache":
            return web.Response(text="Cache flushed.") if self._flush() else web.Response(status=400, text="Failed.")
        if route == "update_weights_from_disk":
            problem = self._load(body)
            return reply({"success": not problem, "message": problem or "Succeeded."}, 400 if problem else 200)
        if route == "abort_request":  # it also holds for a request that has yet to arrive
            self._abort(self.running if body.get("abort_all") else [body["rid"]])
        elif route == "pause_generation":
            self.pause = body["mode"]
            self._retracted |= self.running.keys() if self.pause == "retract" else set()
            self._abort(self.running if self.pause == "abort" else [])
            while self.pause == "abort" and self.running:
                await asyncio.sleep(0.002)
        elif route == "release_memory_occupation":
            if not self._flush():
                return reply({"error": {"message": "requests are still running"}}, 400)
            self.released = {"weights", "kv_cache"}
        elif route == "resume_memory_occupation":
            self.released -= {*(body.get("tags") or self.released)}
        elif route == "continue_generation":
            self.pause = None
        elif route == "update_weight_version":
            self.version = body["new_version"]
            self._abort(self.running if body.get("abort_all_requests", True) else [])
        else:
            return reply({"detail": "Not Found"}, 404)
        return web.Response()

    def _denial(self, request, route):
        if route in _ADMIN_ONLY and not self.admin_key:
            return reply({"error": "This server has no admin key."}, 403)
        checked = route in (*_ADMIN_ONLY, *_ADMIN_IF_KEYED) and self.admin_key not in (None, ANY_KEY)
        if checked and request.headers.get("Authorization") != f"Bearer {self.admin_key}":
            return reply({"error": "Unauthorized"}, 401)
        if route in _ADMIN_ONLY and request.method != "POST":
            return reply({"detail": "Method Not Allowed"}, 405)
        return None

    def _abort(self, rids):
        self.aborted |= {*rids}
        self._to_abort |= {*rids}

    def _load(self, body):
        """Returns what went wrong. A folder that lacks some tensors loads."""
        folder = body["model_path"]
        assert "weights" not in self.released
        if folder in self.broken or not any(Path(folder).glob("*.safetensors")):
            return "Failed to update weights. Rolled back to original weights."
        self.model_path, self.version = folder, body.get("weight_version") or self.version
        return None if not body.get("flush_cache", True) or self._flush() else "The cache was not flushed."

    def _flush(self):
        if self.running.keys() - self._retracted:
            return False
        self.cached_versions.clear()
        return True

    async def _generate(self, request, body):
        if isinstance(body.get("sampling_params"), list):
            return await self._batch(request, body)
        self.bodies.append(body)
        if self.refuse:
            return reply({"error": {"message": "not today"}}, self.refuse)
        prompt, wanted = len(body["input_ids"]), body["sampling_params"].get("max_new_tokens", 128)
        if prompt > self.context - _PROMPT_MARGIN or prompt + (wanted or 0) > self.context:
            return reply({"error": {"message": "too long"}}, 400)
        if body.get("stream") and any(key.startswith("return_flat") for key in body):
            return reply({"error": {"message": "flat outputs in a stream"}}, 400)
        while self.pause:
            await asyncio.sleep(0.002)
        rid = body.get("rid", str(len(self.bodies)))
        rollout = Rollout(self.forward, body, wanted or self.context - prompt)
        self.running[rid] = rollout.tokens
        stream = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        try:
            if body.get("stream"):
                await stream.prepare(request)
            while True:
                sent = len(rollout.tokens)
                finish, is_echo = await self._advance(rid, rollout)
                if not (finish or body.get("stream")):
                    continue
                # The echo of an abort repeats every row, even in an incremental stream.
                cut = sent if body.get("stream") and self.incremental and not is_echo else 0
                out = rollout.output(self.version, finish, cut, is_echo)
                out["meta_info"]["id"] = rid
                self.tamper(out["meta_info"])
                if not body.get("stream"):
                    return reply(out)
                await stream.write(b"data: " + orjson.dumps(out) + b"\n\n" + b"data: [DONE]\n\n" * bool(finish))
                if finish:
                    return stream
        except ConnectionError:
            return stream
        finally:
            del self.running[rid]
            self._to_abort.discard(rid)
            self._retracted.discard(rid)

    async def _batch(self, request, body):
        """Answers when every prompt has ended, or with the first failure."""
        self.batches.append(body["rid"])
        own = zip(body["rid"], body["input_ids"], body["sampling_params"], strict=True)
        bodies = [body | {"rid": rid, "input_ids": ids, "sampling_params": params} for rid, ids, params in own]
        replies = await asyncio.gather(*(self._generate(request, each) for each in bodies))
        failures = [each for each in replies if each.status != 200]
        return failures[0] if failures else reply([orjson.loads(each.body) for each in replies])

    async def _advance(self, rid, rollout):
        """Samples up to two tokens. Returns the finish reason, and whether the request was aborted in the queue."""
        abort = {"type": "abort", "message": "Aborted", "status_code": None}
        while True:
            if rid in self._to_abort and (rid in self._retracted or not rollout.tokens):
                return abort, True
            is_held = len(rollout.tokens) == self.hold_at and rid not in self._to_abort
            if not is_held and self.pause in (None, "abort"):
                break
            await asyncio.sleep(0.002)
        if rid in self._retracted:
            self._retracted.remove(rid)
            rollout.prefill_again(self.model_path)
        assert not self.released
        self.cached_versions.add(self.version)
        finish = rollout.step(self.model_path, self.version)
        if rid in self._to_abort:  # a running request takes one more step, and then reports the abort whatever it drew
            return abort, False
        if not finish and len(rollout.tokens) != self.hold_at:
            finish = rollout.step(self.model_path, self.version)
        return finish, False
