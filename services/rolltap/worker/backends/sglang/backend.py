"""`rolltap worker --backend sglang`."""

from functools import partial

from rolltap.worker.backends.engine.backend import open_engine_backend
from rolltap.worker.backends.sglang.engine import SglangEngine

open_backend = partial(open_engine_backend, SglangEngine)
