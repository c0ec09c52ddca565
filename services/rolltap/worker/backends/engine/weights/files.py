"""Reads and writes a model's safetensors files."""

import json
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from tempfile import mkdtemp
from typing import NamedTuple

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from rolltap._wire.errors import RolltapError, error, invalid
from rolltap.serving.model.checkpoints import FOLDER_FIELD, INDEX_FILE, shard_files
from rolltap.worker.backends.shared.weights import some_names

# A spool holds about this much in memory before it writes a file.
_SHARD_BYTES = 1 << 30


class Header(NamedTuple):
    dtype: str  # as safetensors spells it, such as BF16
    shape: list[int]


class Checkpoint:
    """A folder's tensors. The files stay open, so they can be read after they have been deleted or replaced."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.headers: dict[str, Header] = {}
        self._readers: dict[str, safe_open] = {}
        self._files = []
        for path in shard_files(folder):
            self._files.append(path.open("rb"))
            reader = safe_open(path, "pt")
            if repeated := sorted(self.headers.keys() & reader.keys()):
                raise invalid(FOLDER_FIELD, f"{some_names(repeated)} is in two shards")
            for name in reader.keys():  # noqa: SIM118
                piece = reader.get_slice(name)
                self.headers[name], self._readers[name] = Header(piece.get_dtype(), piece.get_shape()), reader
        self._stamps = self._read_stamps()

    def tensor(self, name: str) -> Tensor:
        self.check_unchanged()
        value: Tensor = self._readers[name].get_tensor(name)
        return value.clone()  # the original is a view of the file

    def tensors(self) -> Iterator[tuple[str, Tensor]]:
        return ((name, self.tensor(name)) for name in self.headers)

    def check_unchanged(self) -> None:
        if self._read_stamps() != self._stamps:
            raise invalid(
                FOLDER_FIELD, f"the files in {str(self.folder)!r} have been overwritten since they were opened"
            )

    def close(self) -> None:
        self._readers.clear()
        for file in self._files:
            file.close()

    def _read_stamps(self) -> list[tuple[int, int]]:
        return [(found.st_size, found.st_mtime_ns) for found in (os.fstat(file.fileno()) for file in self._files)]


class Spool:
    """Writes tensors to a new folder inside `parent`."""

    def __init__(self, parent: Path) -> None:
        try:
            self.folder = Path(mkdtemp(dir=parent))
        except OSError as failure:
            raise _no_room(parent, failure) from None
        self._pending: dict[str, Tensor] = {}
        self._pending_bytes = 0
        self._file_of: dict[str, str] = {}

    def add(self, name: str, value: Tensor) -> None:
        """`value` must be contiguous, and share its memory with no other."""
        self._pending[name] = value
        self._pending_bytes += value.nbytes
        if self._pending_bytes >= _SHARD_BYTES:
            self._write()

    def finish(self) -> None:
        if self._pending:
            self._write()

    def delete(self) -> None:
        self._pending.clear()
        shutil.rmtree(self.folder, ignore_errors=True)

    def _write(self) -> None:
        file = f"model-{len(self._file_of):06}.safetensors"
        self._file_of |= dict.fromkeys(self._pending, file)
        index = json.dumps({"metadata": {}, "weight_map": self._file_of})
        try:
            save_file(self._pending, self.folder / file, {"format": "pt"})
            (self.folder / INDEX_FILE).write_text(index)
        except (OSError, SafetensorError) as failure:
            raise _no_room(self.folder, failure) from None
        self._pending, self._pending_bytes = {}, 0


def _no_room(folder: Path, failure: Exception) -> RolltapError:
    advice = "make room there, or set the worker's TMPDIR"
    return error("INTERNAL", f"the worker cannot write the new weights to {folder} ({failure}): {advice}")
