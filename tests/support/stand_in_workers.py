"""What the stand-ins for rolltap's worker share. It imports no torch, so that their processes start quickly."""

from rolltap.serving.options.fields import field_paths
from rolltap.v1.worker_pb2 import ServeResponse

BASIC_FIELDS = field_paths(
    "stream",
    sampling="max_tokens temperature top_k top_p min_p seed stop_token_ids ignore_eos logit_bias "
    "repetition_penalty frequency_penalty presence_penalty",
    outputs="top_logprobs sampling_mask routed_experts routed_experts_start indexer_topk",
    capture="hooks layers tokens start end",
)


def capabilities(**given):
    return {"max_top_logprobs": 128, "fields": sorted(BASIC_FIELDS), **given}


def check_answer(request, description):
    return ServeResponse(check={"number": request.check, "description": description})
