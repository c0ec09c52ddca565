"""A Parquet file, written a row group at a time."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar

import ml_dtypes
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from rolltap._wire.channels import MIB
from rolltap._wire.stamps import read_stamp
from rolltap._wire.tensors import Array
from rolltap.client._windows import Layout, Rows

ROW_GROUP_BYTES = 4 * MIB
_WINDOWS_PER_ROW_GROUP = 1024


class ParquetShard:
    SUFFIX: ClassVar[str] = ".parquet"

    def __init__(self, path: Path, layout: Layout, metadata: Mapping[str, str]) -> None:
        no_values = np.empty((0, *layout.shape), layout.dtype)
        empty = _table(Rows("", 0, np.empty(0, np.int32), no_values, np.empty(0, object)))
        # Activations seldom repeat, so a dictionary of them would only cost time.
        self._writer = pq.ParquetWriter(
            path,
            empty.schema.with_metadata(metadata),
            compression="zstd",
            use_dictionary=["request_id", "weight_version", "update_id", "update_order"],
            write_statistics=["request_id", "position", "token_id", "weight_version", "update_order"],
        )
        self._group: list[Any] = []
        self._group_bytes = 0

    @staticmethod
    def row_bytes(layout: Layout) -> int:
        return layout.nbytes * (2 if layout.dtype == ml_dtypes.bfloat16 else 1) + 24

    def add(self, rows: Rows) -> None:
        self._group.append(table := _table(rows))
        self._group_bytes += table.nbytes
        if self._group_bytes >= ROW_GROUP_BYTES or len(self._group) == _WINDOWS_PER_ROW_GROUP:
            self._write_group()

    def finish(self) -> None:
        self._write_group()

    def close(self) -> None:
        self._writer.close()

    def _write_group(self) -> None:
        if self._group:
            self._writer.write_table(pa.concat_tables(self._group))
        self._group, self._group_bytes = [], 0


def _table(rows: Rows) -> Any:
    count = len(rows.values)
    values = pa.array(_widened(rows.values).reshape(-1))
    for size in reversed(rows.values.shape[1:]):
        values = pa.FixedSizeListArray.from_arrays(values, size)
    stamps = pa.array(rows.stamps, pa.string()).dictionary_encode()
    versions = [*map(read_stamp, stamps.dictionary.to_pylist())]
    return pa.table(
        {
            "request_id": pa.repeat(rows.request_id, count),
            "position": np.arange(rows.start, rows.start + count, dtype=np.int64),
            "token_id": rows.token_ids,
            "values": values,
            "weight_version": pa.array([each.name for each in versions], pa.string()).take(stamps.indices),
            "update_id": pa.array([each.update_id for each in versions], pa.string()).take(stamps.indices),
            "update_order": pa.array([each.update_order for each in versions], pa.int64()).take(stamps.indices),
        }
    )


def _widened(values: Array) -> Array:
    """Parquet has no bfloat16. The float32 of the same value has its bits in the upper half, a NaN's too."""
    if values.dtype != ml_dtypes.bfloat16:
        return values
    return (values.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
