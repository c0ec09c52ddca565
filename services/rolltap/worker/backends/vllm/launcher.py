"""The process that runs vLLM's core. With one rank, it also runs the model."""

import logging
import os

from rolltap.serving.process.startup import StartupError
from rolltap.worker.backends.engine.hook_points import check_hook_points
from rolltap.worker.backends.engine.process.lifetime import ending_on_failure, join_worker
from rolltap.worker.backends.vllm.hook_points import HOOK_POINTS, TESTED_VERSION
from rolltap.worker.backends.vllm.names import TITLE


def main() -> None:
    worker, launch = join_worker()
    # vLLM sets its own level only after its imports.
    logging.basicConfig(level=os.environ["VLLM_LOGGING_LEVEL"].upper())
    with ending_on_failure(TITLE, launch.folder, logging.INFO):
        check_hook_points("vllm", TESTED_VERSION, HOOK_POINTS)
        # Importing vLLM is slow and may fail, so it comes after the steps above.
        from rolltap.worker.backends.vllm.arguments import engine_config
        from rolltap.worker.backends.vllm.core_loop import CoreLoop

        try:
            loop = CoreLoop(engine_config(launch), worker)
        except ValueError as failure:
            if launch.config.kv_cache_mb and "auto-fit" in str(failure):  # vLLM names an option that is not in use
                raise StartupError("the KV cache has no room for a request: raise --kv-cache-mb") from None
            raise
    with ending_on_failure(TITLE, launch.folder, logging.ERROR):
        loop.serve()
