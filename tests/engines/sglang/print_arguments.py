"""Run in SGLang's venv. For each given set of WorkerConfig fields, it prints SGLang's arguments or the refusal."""

import json
import sys

from rolltap.serving.process.startup import StartupError
from rolltap.worker.backends.sglang.arguments import server_arguments
from rolltap.worker.config import WorkerConfig


def outcome(fields):
    try:
        return server_arguments(WorkerConfig(backend="sglang", **fields)).resolved_dict()
    except StartupError as refusal:
        return str(refusal)


print(json.dumps([outcome(fields) for fields in json.loads(sys.argv[1])], default=str))
