"""The routes of SGLang's dialect: the server's own, and sgl-router's for workers."""

from rolltap.router.fronts.http.dialect import Dialect, Route
from rolltap.router.fronts.http.errors import plain_error, sglang_error
from rolltap.router.fronts.http.sglang import adapters, control, generate, info, weights, workers
from rolltap.serving.auth.access import Role

SGLANG = Dialect(
    "SGLang",
    [
        Route("POST", "/generate", Role.CLIENT, generate.generate, sglang_error),
        # With `abort_all`, the handler also requires the admin role.
        Route("POST", "/abort_request", Role.CLIENT, generate.abort_request, sglang_error),
        Route("POST", "/load_lora_adapter", Role.ADMIN, adapters.load, sglang_error),
        Route("POST", "/unload_lora_adapter", Role.ADMIN, adapters.unload, sglang_error),
        Route("GET", "/model_info", Role.ADMIN, info.model_info, sglang_error),
        Route("GET", "/get_model_info", Role.ADMIN, info.model_info, sglang_error),
        Route("GET", "/get_server_info", Role.ADMIN, info.server_info, sglang_error),
        Route("GET", "/health_generate", Role.ADMIN, info.health_generate, sglang_error),
        Route("GET", "/ready", Role.ADMIN, info.ready, sglang_error),
        Route("GET", "/v1/loads", Role.ADMIN, info.loads, sglang_error),
        Route("GET", "/flush_cache", Role.ADMIN, control.flush_cache, sglang_error),
        Route("POST", "/flush_cache", Role.ADMIN, control.flush_cache, sglang_error),
        Route("POST", "/pause_generation", Role.ADMIN, control.pause_generation, sglang_error),
        Route("POST", "/continue_generation", Role.ADMIN, control.continue_generation, sglang_error),
        Route("POST", "/release_memory_occupation", Role.ADMIN, control.release_memory_occupation, sglang_error),
        Route("POST", "/resume_memory_occupation", Role.ADMIN, control.resume_memory_occupation, sglang_error),
        Route("GET", "/workers", Role.ADMIN, workers.list_workers, plain_error),
        Route("POST", "/workers", Role.ADMIN, workers.add_worker, plain_error),
        Route("DELETE", "/workers/{worker}", Role.ADMIN, workers.remove_worker, plain_error),
        # Older versions of sgl-router have these instead.
        Route("GET", "/list_workers", Role.ADMIN, workers.list_urls, plain_error),
        Route("POST", "/add_worker", Role.ADMIN, workers.add_url, plain_error),
        Route("POST", "/remove_worker", Role.ADMIN, workers.remove_url, plain_error),
        *weights.ROUTES,
    ],
)
