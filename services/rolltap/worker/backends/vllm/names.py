"""The names that the worker, vLLM's core and its ranks agree on."""

TITLE = "vLLM"
# The ranks' environment has the hook's settings and the engine's folder. Both differ at each start, so they must stay
# out of vLLM's config, which is the key of its compile cache.
SETTINGS_VARIABLE, FOLDER_VARIABLE = "ROLLTAP_HOOK_SETTINGS", "ROLLTAP_ENGINE_FOLDER"
# The key of a run's plan in its request's `extra_args`, which vLLM passes to every rank.
PLAN = "rolltap_plan"
