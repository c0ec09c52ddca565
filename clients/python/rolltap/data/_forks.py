"""Keeps gRPC still in a DataLoader's forked workers, which never call it and read through a process of their own.

gRPC's locks and sockets are in an unknown state after a fork, so any gRPC code that runs in the child can abort it.
"""

import gc
import os


def keep_grpc_out_of_forks() -> None:
    # Otherwise gRPC starts its threads again in the child. It reads the variable when the first channel opens.
    os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
    # Otherwise the child's garbage collector may free one of the parent's finished calls.
    os.register_at_fork(after_in_child=gc.freeze)
