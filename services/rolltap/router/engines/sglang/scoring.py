"""Scores tokens with one request to SGLang's /generate, which samples nothing."""

from typing import Any

import numpy as np
import pybase64

from rolltap._wire.chunks import ABORT, LENGTH, Chunk
from rolltap._wire.output_arrays import chosen_ids
from rolltap._wire.tensors import Array
from rolltap.router.engines.base import Job
from rolltap.router.engines.http.scoring import scored, whole_sequence
from rolltap.router.engines.http.transport import Transport, token_count
from rolltap.router.engines.sglang.reply import read_chosen, read_floats
from rolltap.router.engines.sglang.request import Launch, generate_body


async def score(transport: Transport, job: Job, name: str, launch: Launch) -> Chunk:
    body = generate_body(whole_sequence(job), 0, name, launch)
    body["sampling_params"] = {"max_new_tokens": 0}
    # SGLang's rows start with one for this position, which has no logprob.
    body["logprob_start_len"] = len(job.prompt.token_ids) - 1
    if body.pop("return_flat_raw_output_top_logprobs", False):
        body["return_flat_raw_top_logprobs"] = True
    reply = await transport.post("/generate", body, job.trace_context)
    with transport.reading("input_token_logprobs"):
        meta = reply["meta_info"]
        finish, version = meta["finish_reason"], str(meta.get("weight_version") or "")
        if int(finish.get("status_code") or 0) >= 400:
            raise transport.refusal(int(finish["status_code"]), finish.get("message", ""))
        if finish["type"] == "abort":
            return Chunk(0, {}, ABORT, version)
        return Chunk(0, _arrays(meta, job), LENGTH, version, token_count(meta.get("cached_tokens", 0)))


def _arrays(meta: dict[str, Any], job: Job) -> dict[str, Array]:
    tokens, outputs, rows = scored(job), job.request.outputs, meta["input_token_logprobs"][1:]
    if [row[1] for row in rows] != tokens.tolist():
        raise ValueError("they are not of the scored tokens")
    arrays = {"token_ids": tokens, "logprobs": read_floats([row[0] for row in rows])}
    if k := outputs.top_logprobs:
        for name, key, dtype in (("top_token_ids", "idx", "<i4"), ("top_logprobs", "val", "<f4")):
            data = pybase64.b64decode(meta[f"input_top_logprobs_{key}_flat_b64"], validate=True)
            arrays[name] = np.frombuffer(data, dtype).reshape(len(tokens), k)
    if (chosen := chosen_ids(outputs)) is not None:
        arrays["chosen_logprobs"] = read_chosen(meta["input_token_ids_logprobs"][1:], chosen)
    return arrays
