"""The routes of vLLM's dialect."""

from rolltap.router.fronts.http.dialect import Dialect, Route
from rolltap.router.fronts.http.errors import vllm_error
from rolltap.router.fronts.http.vllm import adapters, control, generate, tokens, weights
from rolltap.serving.auth.access import Role

VLLM = Dialect(
    "vLLM",
    [
        Route("POST", "/inference/v1/generate", Role.CLIENT, generate.generate, vllm_error),
        Route("POST", "/tokenize", Role.CLIENT, tokens.tokenize, vllm_error),
        Route("POST", "/detokenize", Role.CLIENT, tokens.detokenize, vllm_error),
        Route("GET", "/is_paused", Role.ADMIN, control.is_paused, vllm_error),
        *weights.ROUTES,
        Route("POST", "/v1/load_lora_adapter", Role.ADMIN, adapters.load, vllm_error),
        Route("POST", "/v1/unload_lora_adapter", Role.ADMIN, adapters.unload, vllm_error),
    ],
)
