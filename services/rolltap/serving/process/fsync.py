"""Makes files and folders durable."""

import os
from pathlib import Path


def sync(path: Path) -> None:
    """Flushes a file's contents, or a folder's list of entries, to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
