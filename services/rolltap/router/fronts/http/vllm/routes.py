"""The routes of vLLM's dialect."""

from rolltap.router.fronts.http.dialect import Dialect, Route
from rolltap.router.fronts.http.errors import vllm_error
from rolltap.router.fronts.http.vllm import adapters, control, generate, info, tokens, weights
from rolltap.serving.auth.access import Role

VLLM = Dialect(
    "vLLM",
    [
        Route("POST", "/inference/v1/generate", Role.CLIENT, generate.generate, vllm_error),
        Route("POST", "/tokenize", Role.CLIENT, tokens.tokenize, vllm_error),
        Route("POST", "/detokenize", Role.CLIENT, tokens.detokenize, vllm_error),
        Route("GET", "/server_info", Role.ADMIN, info.server_info, vllm_error),
        Route("GET", "/version", Role.ADMIN, info.version, vllm_error),
        Route("GET", "/load", Role.ADMIN, info.load, vllm_error),
        Route("GET", "/openapi.json", Role.ADMIN, info.openapi, vllm_error),
        Route("POST", "/pause", Role.ADMIN, control.pause, vllm_error),
        Route("POST", "/resume", Role.ADMIN, control.resume, vllm_error),
        Route("POST", "/reset_prefix_cache", Role.ADMIN, control.reset_prefix_cache, vllm_error),
        Route("POST", "/reset_mm_cache", Role.ADMIN, control.reset_media_cache, vllm_error),
        Route("POST", "/reset_encoder_cache", Role.ADMIN, control.reset_media_cache, vllm_error),
        Route("POST", "/sleep", Role.ADMIN, control.sleep, vllm_error),
        Route("POST", "/release_kv_cache_memory", Role.ADMIN, control.release_kv_cache_memory, vllm_error),
        Route("POST", "/wake_up", Role.ADMIN, control.wake_up, vllm_error),
        Route("POST", "/abort_requests", Role.ADMIN, control.abort_requests, vllm_error),
        Route("GET", "/is_sleeping", Role.ADMIN, control.is_sleeping, vllm_error),
        Route("GET", "/is_paused", Role.ADMIN, control.is_paused, vllm_error),
        *weights.ROUTES,
        Route("POST", "/v1/load_lora_adapter", Role.ADMIN, adapters.load, vllm_error),
        Route("POST", "/v1/unload_lora_adapter", Role.ADMIN, adapters.unload, vllm_error),
    ],
)
