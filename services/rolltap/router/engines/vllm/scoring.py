"""The request to /inference/v1/generate that scores tokens as part of its prompt, and its reply."""

from typing import Any

import numpy as np

from rolltap._wire.chunks import ABORT, LENGTH, Chunk
from rolltap._wire.output_arrays import chosen_ids
from rolltap._wire.tensors import Array
from rolltap.router.engines.base import Job
from rolltap.router.engines.http.scoring import scored, whole_sequence
from rolltap.router.engines.http.transport import token_count
from rolltap.router.engines.vllm.reply import read_npy, unclamped
from rolltap.router.engines.vllm.request import generate_body


def score_body(job: Job, name: str, context_length: int, reuses_prefix: bool) -> dict[str, Any]:
    """`reuses_prefix` says that the server takes from its cache only the positions before the first scored one."""
    params = {
        "max_tokens": 1,  # vLLM takes no fewer
        "temperature": 0,
        "detokenize": False,
        "prompt_logprobs": job.request.outputs.top_logprobs,
        "prompt_logprob_start": len(job.prompt.token_ids) - 1,
        "skip_reading_prefix_cache": not reuses_prefix,
    }
    if (chosen := chosen_ids(job.request.outputs)) is not None:
        params["prompt_logprob_token_ids"] = np.broadcast_to(chosen, (len(scored(job)), chosen.shape[-1])).tolist()
    body = generate_body(whole_sequence(job), 0, name, context_length, positional_noise=True)
    return body | {"sampling_params": params, "stream": False, "stream_options": None}


def read_scores(reply: Any, job: Job) -> Chunk:
    [choice] = reply["choices"]
    if choice["finish_reason"] == "abort":
        return Chunk(0, {}, ABORT)
    cached = (reply["usage"].get("prompt_tokens_details") or {}).get("cached_tokens")
    return Chunk(
        0, _arrays(reply, job), LENGTH, str(choice["weight_versions"][-1]["version"]), token_count(cached or 0)
    )


def _arrays(reply: Any, job: Job) -> dict[str, Array]:
    """Each of vLLM's rows maps ids to entries, and has the scored token and the top k."""
    tokens, outputs = scored(job), job.request.outputs
    rows = reply["prompt_logprobs"][len(job.prompt.token_ids) :]
    own = [row[str(token)] for row, token in zip(rows, tokens.tolist(), strict=True)]
    arrays = {"token_ids": tokens, "logprobs": unclamped([entry["logprob"] for entry in own])}
    if k := outputs.top_logprobs:
        best = [_best(row, k) for row in rows]
        logprobs = unclamped([[row[token]["logprob"] for token in ids] for row, ids in zip(rows, best, strict=True)])
        arrays["top_token_ids"] = np.where(np.isneginf(logprobs), np.int32(-1), np.array(best).astype(np.int32))
        arrays["top_logprobs"] = logprobs
    if outputs.ranks:
        arrays["ranks"] = np.array([entry["rank"] for entry in own], np.int32)
    if outputs.HasField("chosen_token_ids"):
        arrays["chosen_logprobs"] = read_npy(reply["prompt_token_id_logprobs"]).astype(np.float32)
    return arrays


def _best(row: dict[str, Any], k: int) -> list[str]:
    return sorted(row, key=lambda token: -row[token]["logprob"])[:k]
