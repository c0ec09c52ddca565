"""Keeps rolltap's files from the machine's other users."""

import logging
import os
import stat
from contextlib import suppress
from pathlib import Path

log = logging.getLogger(__name__)

PRIVATE_FOLDER = 0o700
PRIVATE_FILE = 0o600
GROUP_AND_OTHERS = 0o077

_SERVICE_FOLDERS = {"sessions", "spool", "telemetry"}


def open_private(path: str, flags: int) -> int:
    """An `opener` for `open`, which makes a file that only its owner can read."""
    return os.open(path, flags, PRIVATE_FILE)


def make_private(folder: Path) -> None:
    """Creates a service's folder inside --data-dir, and removes other users' access to everything in it.

    --data-dir itself keeps its mode if it holds anything else, since it may be a home or a project folder.
    """
    for each in (folder.parent, folder):
        each.mkdir(PRIVATE_FOLDER, parents=True, exist_ok=True)
    if folder.stat().st_mode & GROUP_AND_OTHERS:
        for path in folder.rglob("*"):
            restrict(path)
        restrict(folder.resolve())  # last, so that an interrupted start is resumed by the next start
        if folder.stat().st_mode & GROUP_AND_OTHERS:
            log.warning("cannot change the mode of %s, so other users of this machine may be able to read it", folder)
    with suppress(PermissionError):
        if {entry.name for entry in folder.parent.iterdir()} <= _SERVICE_FOLDERS:
            restrict(folder.parent)


def restrict(path: Path) -> None:
    """Takes all access away from the group and others. Leaves a link, or another user's file, as it is."""
    with suppress(FileNotFoundError, PermissionError):
        mode = path.lstat().st_mode
        if mode & GROUP_AND_OTHERS and not stat.S_ISLNK(mode):
            path.chmod(stat.S_IMODE(mode) & ~GROUP_AND_OTHERS)
