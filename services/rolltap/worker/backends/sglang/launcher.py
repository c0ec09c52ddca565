"""The process between the worker and SGLang's ranks. SGLang's processes end with it, and it ends with the worker."""

import logging
import signal
import tempfile

from rolltap.worker.backends.engine.hook_points import check_hook_points
from rolltap.worker.backends.engine.messages import HookSettings, unpack
from rolltap.worker.backends.engine.process.lifetime import end_engine, ending_on_failure, join_worker
from rolltap.worker.backends.sglang.hook_points import HOOK_POINTS, TESTED_VERSION
from rolltap.worker.backends.sglang.names import TITLE


def main() -> None:
    worker, launch = join_worker()
    tempfile.tempdir = str(launch.folder)  # SGLang makes its sockets there, and never removes them
    with ending_on_failure(TITLE, launch.folder, logging.INFO):
        check_hook_points("sglang", TESTED_VERSION, HOOK_POINTS)
        # Importing SGLang is slow and may fail, so it comes after the steps above.
        from rolltap.worker.backends.sglang.arguments import server_arguments
        from rolltap.worker.backends.sglang.relay import start_ranks

        targets = unpack(launch.hook_settings, HookSettings).adapter_targets
        relay = start_ranks(server_arguments(launch.config, targets), launch)
    # SGLang's watchdog sends this when a rank dies. SGLang's own handler exits with pages of leak reports.
    signal.signal(signal.SIGQUIT, lambda *_: end_engine())
    with ending_on_failure(TITLE, launch.folder, logging.ERROR):
        relay.serve(worker)
