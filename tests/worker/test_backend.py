"""The registry of backends."""

import subprocess
import sys

from rolltap.worker.backend import BACKENDS


def test_a_worker_imports_no_engine_until_its_backend_is_chosen():
    script = "import sys, rolltap.worker.app; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert "rolltap.worker.backend" in modules
    assert not {"torch", "transformers", *BACKENDS.values()} & {*modules}
