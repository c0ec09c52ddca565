"""`rolltap worker --backend sglang`."""

import os
import sys
from functools import partial

from rolltap.worker.backends.engine.backend import open_engine_backend
from rolltap.worker.backends.engine.process.handle import EngineProcess, EngineProgram
from rolltap.worker.backends.engine.process.messages import Launch
from rolltap.worker.backends.sglang.names import TITLE


def _environment(launch: Launch) -> dict[str, str]:
    defaults = {
        # Without these, the ranks meet on a TCP port that is open on every address.
        "SGLANG_HOST_IP": "127.0.0.1",
        "SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": (launch.folder / "ranks").as_uri(),
        "TQDM_DELAY": "inf",  # SGLang's progress bars ignore TQDM_DISABLE
    }
    fixed = {"SGLANG_FORCE_STREAM_INTERVAL": str(sys.maxsize)}  # so that a run's only reply is its last
    return {**defaults, **os.environ, **fixed}


_PROGRAM = EngineProgram(TITLE, "rolltap.worker.backends.sglang.launcher", _environment)

open_backend = partial(open_engine_backend, partial(EngineProcess, _PROGRAM))
