"""A safetensors file. The library writes only tensors that are whole in memory, so this joins spooled ones."""

import json
import shutil
import struct
import tempfile
from collections.abc import Mapping
from itertools import groupby
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from safetensors import safe_open

from rolltap._wire.stamps import read_stamp
from rolltap.client._windows import Layout, Rows

_DTYPES = {"float64": "F64", "float32": "F32", "float16": "F16", "bfloat16": "BF16", "int64": "I64", "int32": "I32"}
_INT32, _INT64 = Layout(np.dtype("<i4"), ()), Layout(np.dtype("<i8"), ())


class SafetensorsShard:
    SUFFIX: ClassVar[str] = ".safetensors"

    def __init__(self, path: Path, layout: Layout, metadata: Mapping[str, str]) -> None:
        self._path, self._metadata = path, metadata
        columns = {"values": layout, "position": _INT64, "token_id": _INT32}
        columns |= {"request_index": _INT32, "weight_version_index": _INT32}
        # Widest first, so that every tensor is aligned.
        self._columns = dict(sorted(columns.items(), key=lambda column: -column[1].dtype.itemsize))
        self._spools = {name: tempfile.TemporaryFile(dir=path.parent) for name in columns}  # noqa: SIM115
        self._requests: dict[str, int] = {}
        self._stamps: dict[str, int] = {}
        self._count = 0

    @staticmethod
    def row_bytes(layout: Layout) -> int:
        return layout.nbytes + _INT64.nbytes + 3 * _INT32.nbytes

    def add(self, rows: Rows) -> None:
        count, index = len(rows.values), self._requests.setdefault(rows.request_id, len(self._requests))
        self._spools["values"].write(rows.values.tobytes())
        self._spools["position"].write(np.arange(rows.start, rows.start + count, dtype=_INT64.dtype).tobytes())
        self._spools["token_id"].write(rows.token_ids.tobytes())
        self._spools["request_index"].write(np.full(count, index, _INT32.dtype).tobytes())
        for stamp, run in groupby(rows.stamps):
            index = self._stamps.setdefault(stamp, len(self._stamps))
            self._spools["weight_version_index"].write(np.full(len(list(run)), index, _INT32.dtype).tobytes())
        self._count += count

    def finish(self) -> None:
        versions = [*map(read_stamp, self._stamps)]
        lists = {
            "request_ids": [*self._requests],
            "weight_versions": [each.name for each in versions],
            "update_ids": [each.update_id for each in versions],
            "update_orders": [each.update_order for each in versions],
        }
        names = {name: json.dumps(values) for name, values in lists.items()}
        header: dict[str, Any] = {"__metadata__": {**self._metadata, **names}}
        end = 0
        for name, layout in self._columns.items():
            start, end = end, end + self._count * layout.nbytes
            shape = [self._count, *layout.shape]
            header[name] = {"dtype": _DTYPES[layout.dtype.name], "shape": shape, "data_offsets": [start, end]}
        text = json.dumps(header, separators=(",", ":")).encode()
        text += b" " * (-len(text) % 8)
        with self._path.open("wb") as file:
            file.write(struct.pack("<Q", len(text)) + text)
            for name in self._columns:
                self._spools[name].seek(0)
                shutil.copyfileobj(self._spools[name], file)
        with safe_open(self._path, "numpy"):  # the library checks the header against the file
            pass

    def close(self) -> None:
        for spool in self._spools.values():
            spool.close()
