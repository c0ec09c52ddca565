"""vLLM's way into each rank. Only an engine that names this class as its `worker_extension_cls` loads it."""

import ctypes
import logging
import os
import signal
from pathlib import Path
from typing import Any

from vllm.v1.worker.gpu.model_runner import GPUModelRunner

from rolltap.serving.process.startup import StartupError
from rolltap.worker.backends.engine.process.lifetime import ending_on_failure
from rolltap.worker.backends.vllm.inside.runner import HookedRunner
from rolltap.worker.backends.vllm.names import FOLDER_VARIABLE, TITLE

_PR_SET_PDEATHSIG = 1


class RolltapExtension:
    def init_worker_extension(self: Any) -> None:
        """vLLM calls this on its worker, once that has a model runner and before the model loads."""
        with ending_on_failure(TITLE, Path(os.environ[FOLDER_VARIABLE]), logging.INFO):
            runner = self.model_runner
            if not isinstance(runner, GPUModelRunner):
                raise StartupError(f"vLLM uses {type(runner).__name__} here, which rolltap cannot plug into")
            runner.__class__ = type("RolltapRunner", (HookedRunner, type(runner)), {})
            if self.parallel_config.world_size > 1:  # a rank that waits in a collective would not obey SIGTERM
                ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)

    def unused_adapter_layers(self: Any, number: int) -> list[str]:
        """The layers of a loaded adapter that match none of the model's. vLLM would leave them out without a word."""
        manager = self.model_runner.lora_manager._adapter_manager
        return sorted(manager.get_adapter(number).loras.keys() - manager.modules.keys())
