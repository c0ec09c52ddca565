"""With this folder on PYTHONPATH, a process adds up the CPU seconds that it spends in a model's modules.

It keeps the total in the file MODEL_CLOCK/PID. A sampler is no part of the model, even where it is a module.
"""

import os
import threading
import time
from pathlib import Path

import numpy as np
from torch import nn

_call, _thread, _totals = nn.Module.__call__, threading.local(), {}


def _timed(module, *arguments, **options):
    if getattr(_thread, "inside", False) or "Sampl" in type(module).__name__:
        return _call(module, *arguments, **options)
    _thread.inside, began = True, time.thread_time()
    try:
        return _call(module, *arguments, **options)
    finally:
        _thread.inside = False
        if (pid := os.getpid()) not in _totals:
            _totals[pid] = np.memmap(Path(os.environ["MODEL_CLOCK"], str(pid)), np.float64, "w+", shape=1)
        _totals[pid][0] += time.thread_time() - began


nn.Module.__call__ = _timed
