"""Hands the arrays of probes and edits to the engine's ranks as files, so that a run's plan only names them."""

import io
import pickle
from collections import Counter
from collections.abc import Collection, Sequence
from pathlib import Path
from weakref import WeakValueDictionary

import numpy as np

from rolltap._wire.channels import MIB
from rolltap._wire.shared_tensors import SharedArray
from rolltap.tap._edits import RowEdit
from rolltap.tap._probes import RowProbe
from rolltap.worker.backends.engine.interface import new_run_id

# The distinct arrays of the runs that are in the engine. Each rank has them on its device.
MAX_HELD_BYTES = 64 * MIB
# The files that no run uses, which are kept for later requests.
MAX_SPARE_BYTES = 256 * MIB

_loaded: "WeakValueDictionary[bytes, SharedArray]" = WeakValueDictionary()


def arrays_of(edits: Sequence[RowEdit], probes: Sequence[RowProbe] = ()) -> frozenset[SharedArray]:
    return frozenset([*(edit.change.array for edit in edits if edit.change.array), *(each.weight for each in probes)])


class ArrayFiles:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._users: Counter[bytes] = Counter()
        # For each spare file, oldest first: its size, and a run id that is above those of all the runs that used it.
        self._spare: dict[bytes, tuple[int, str]] = {}
        self._held_bytes = self._spare_bytes = 0

    def fit(self, arrays: Collection[SharedArray]) -> bool:
        """Whether a run with these may start now. With no other run's arrays in the engine, any run may."""
        new = sum(array.values.nbytes for array in arrays if array.digest not in self._users)
        alone = len(self._users) == sum(array.digest in self._users for array in arrays)
        return not new or alone or self._held_bytes + new <= MAX_HELD_BYTES

    def hold(self, arrays: Collection[SharedArray]) -> None:
        """Call it before a run with these arrays starts. If it raises OSError, none is held."""
        for array in arrays:
            if array.digest not in self._users and array.digest not in self._spare:
                self._write(array)
        for array in arrays:
            if array.digest not in self._users:
                self._spare_bytes -= self._spare.pop(array.digest)[0]
                self._held_bytes += array.values.nbytes
            self._users[array.digest] += 1

    def release(self, arrays: Collection[SharedArray]) -> None:
        for array in arrays:
            self._users[array.digest] -= 1
            if not self._users[array.digest]:
                del self._users[array.digest]
                self._held_bytes -= array.values.nbytes
                self._add_spare(array)

    def sweep(self, run_id: str) -> None:
        """Deletes the oldest spare files, given a run that has been in a pass.

        A rank may still read the files of a run that the worker has stopped, until the engine is at a later run.
        """
        while self._spare_bytes > MAX_SPARE_BYTES:
            digest, (size, unused_from) = next(iter(self._spare.items()))
            if run_id < unused_from:
                return
            self._path(digest).unlink(missing_ok=True)
            del self._spare[digest]
            self._spare_bytes -= size

    def dumps(self, items: Sequence[RowEdit] | Sequence[RowProbe]) -> bytes:
        """A pickle whose arrays load from their files, or nothing for no items."""
        if not items:
            return b""
        pickler = pickle.Pickler(file := io.BytesIO())
        pickler.dispatch_table = {SharedArray: lambda array: (_load, (array.digest, str(self._path(array.digest))))}
        pickler.dump(items)
        return file.getvalue()

    def _write(self, array: SharedArray) -> None:
        try:
            np.save(self._path(array.digest), array.values)
        except OSError:
            self._path(array.digest).unlink(missing_ok=True)
            raise
        self._add_spare(array)

    def _add_spare(self, array: SharedArray) -> None:
        self._spare[array.digest] = array.values.nbytes, new_run_id()
        self._spare_bytes += array.values.nbytes

    def _path(self, digest: bytes) -> Path:
        return self._folder / f"{digest.hex()}.npy"


def _load(digest: bytes, path: str) -> SharedArray:
    if (array := _loaded.get(digest)) is None:
        array = _loaded[digest] = SharedArray(digest, np.load(path))
    return array
