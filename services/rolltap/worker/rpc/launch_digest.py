"""Tells apart two checkpoints that workers were started from under one name and one --weight-version."""

import hashlib
import json
import struct
from contextlib import suppress
from pathlib import Path

from huggingface_hub import try_to_load_from_cache

_TENSORS = 256
_BYTES_PER_TENSOR = 4096


def launch_digest(model: str) -> bytes:
    """A digest of the start of some tensors, however they are sharded, or b"" if they cannot be read."""
    with suppress(OSError, ValueError, KeyError, struct.error):
        folder = Path(model)
        if not folder.is_dir() and isinstance(config := try_to_load_from_cache(model, "config.json"), str):
            folder = Path(config).parent
        if places := sorted(place for file in folder.glob("*.safetensors") for place in _places(file)):
            digest = hashlib.sha256()
            for _, file, start, end in places[:: len(places) // _TENSORS + 1]:
                with file.open("rb") as stream:
                    stream.seek(start)
                    digest.update(stream.read(min(end - start, _BYTES_PER_TENSOR)))
            return digest.digest()[:16]
    return b""


def _places(file: Path) -> list[tuple[str, Path, int, int]]:
    """Each tensor's name and range of bytes. A file is its JSON header's size, that header, and the data."""
    with file.open("rb") as stream:
        (size,) = struct.unpack("<Q", stream.read(8))
        header = json.loads(stream.read(min(size, file.stat().st_size)))
    header.pop("__metadata__", None)
    ranges = {name: tensor["data_offsets"] for name, tensor in header.items()}
    return [(name, file, 8 + size + start, 8 + size + end) for name, (start, end) in ranges.items()]
