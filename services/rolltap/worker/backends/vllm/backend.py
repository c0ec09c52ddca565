"""`rolltap worker --backend vllm`."""

import os
from functools import partial

from rolltap.worker.backends.engine.backend import open_engine_backend
from rolltap.worker.backends.engine.process.handle import EngineProcess, EngineProgram
from rolltap.worker.backends.engine.process.messages import Launch
from rolltap.worker.backends.vllm.names import FOLDER_VARIABLE, SETTINGS_VARIABLE, TITLE


def _environment(launch: Launch) -> dict[str, str]:
    defaults = {
        "VLLM_HOST_IP": "127.0.0.1",  # without it, vLLM listens on the machine's public address
        "VLLM_LOGGING_LEVEL": "ERROR",
        "VLLM_WORKER_MULTIPROC_METHOD": "spawn",
    }
    fixed = {
        SETTINGS_VARIABLE: launch.hook_settings,
        FOLDER_VARIABLE: str(launch.folder),
        "VLLM_RPC_BASE_PATH": str(launch.folder),
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # the engine's core runs in the process that the worker starts
    }
    if not launch.config.no_hooks:  # in a long pass, some models would give each rank only some tokens' residual stream
        defaults["VLLM_RESIDUAL_SP_MIN_TOKENS"] = "0"
    if launch.config.device == "cpu":
        fixed["VLLM_TARGET_DEVICE"] = "cpu"
    return {**defaults, **os.environ, **fixed}


PROGRAM = EngineProgram(TITLE, "rolltap.worker.backends.vllm.launcher", _environment)

open_backend = partial(open_engine_backend, partial(EngineProcess, PROGRAM))
