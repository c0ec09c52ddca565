"""The sampling requests of trainers whose clients cannot be installed for the tests, with their default options.

The fields are those of SkyRL a956457, prime-rl 559b447, slime 624b824, Miles 31f1ca9 and AReaL 4aef98d. Each entry
takes a prompt's token ids and a temperature, and gives a path and a body.
"""

from tests.support.models import EOS

_VLLM, _SGLANG, _OPENAI = "/inference/v1/generate", "/generate", "/v1/completions"
_TOKENS = 3
_AREAL = {"top_p": 1.0, "top_k": 10**8, "stop_token_ids": [EOS], "ignore_eos": False, "skip_special_tokens": True}
_SLIME = {"top_p": 1.0, "top_k": -1, "stop": None, "stop_token_ids": None, "skip_special_tokens": False}
_SLIME |= {"no_stop_trim": True, "spaces_between_special_tokens": False}


def _vllm(**params):
    def request(ids, temperature):
        options = {"temperature": temperature, "max_tokens": _TOKENS, "top_p": 1.0, "top_k": -1, "min_p": 0.0}
        return _VLLM, {"token_ids": ids, "cache_salt": "3", "sampling_params": {**options, "logprobs": 1, **params}}

    return request


def _sglang(params, **fields):
    def request(ids, temperature):
        options = {"temperature": temperature, "max_new_tokens": _TOKENS, **params}
        return _SGLANG, {"input_ids": ids, "sampling_params": options, "return_logprob": True, **fields}

    return request


def _areal_on_vllm(ids, temperature):
    fields = {"return_tokens_as_token_ids": True, "logprobs": 0, "use_beam_search": False, "stream": False}
    return _OPENAI, {"prompt": ids, "temperature": temperature, "max_tokens": _TOKENS, **_AREAL, **fields}


SAMPLING = {
    "skyrl": _vllm(min_tokens=1, skip_special_tokens=True, include_stop_str_in_output=True, stop=None),
    "prime-rl": _vllm(return_token_ids=True, stop_token_ids=[EOS], skip_special_tokens=False),
    "slime": _sglang(_SLIME),
    "miles": _sglang(_SLIME, return_routed_experts=False, return_indexer_topk=False),
    "areal-sglang": _sglang({**_AREAL, "frequency_penalty": 0.0}, image_data=[], stream=False),
    "areal-vllm": _areal_on_vllm,
}


def read(path, reply):
    """The sampled token ids and their logprobs, from the keys that these clients read."""
    if path == _SGLANG:
        rows = reply["meta_info"]["output_token_logprobs"]
        return [row[1] for row in rows], [row[0] for row in rows]
    [choice] = reply["choices"]
    logprobs = choice["logprobs"]
    if path == _OPENAI:
        return [int(name.removeprefix("token_id:")) for name in logprobs["tokens"]], logprobs["token_logprobs"]
    return choice["token_ids"], [entry["logprob"] for entry in logprobs["content"]]
