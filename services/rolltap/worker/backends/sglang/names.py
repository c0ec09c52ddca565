"""Names that the worker, the launcher and the ranks share."""

TITLE = "SGLang"

# The keys of a request's `custom_params`, which SGLang passes to every rank.
PLAN, REUSABLE = "rolltap_plan", "rolltap_reusable"

# The file, in the engine's folder, where the first rank keeps its load statistics.
LOAD_FILE = "load"
