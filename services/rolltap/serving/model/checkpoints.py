"""Finds and fingerprints the weight files in an update's folder. These functions block."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from rolltap._wire.errors import RolltapError, invalid

FOLDER_FIELD = "part.source.folder"
SINGLE_FILE, INDEX_FILE = "model.safetensors", "model.safetensors.index.json"


def shard_files(folder: Path, *, for_stock_server: bool = False) -> list[Path]:
    """The files that are loaded from a folder.

    transformers prefers the single file to the index. A stock server prefers the index, and otherwise loads every file.
    """
    single, index = folder / SINGLE_FILE, folder / INDEX_FILE
    if index.exists() and (for_stock_server or not single.exists()):
        return sorted({folder / name for name in json.loads(index.read_bytes())["weight_map"].values()})
    return sorted(folder.glob("*.safetensors")) if for_stock_server else [single]


def fingerprint(folder: str) -> bytes:
    """A digest of the names, sizes and times of a folder's weight files, or b"" if it has none that can be read.

    Trainers often save each step to one path, so a folder is loaded again only while its fingerprint is the same.
    """
    try:
        found = [*sorted(Path(folder).glob("*.safetensors*")), *Path(folder).glob("adapter_config.json")]
        files = {file.name: file.stat() for file in found}
    except (OSError, ValueError):
        return b""
    facts = [(name, stat.st_size, stat.st_mtime_ns) for name, stat in files.items()]
    return hashlib.sha256(json.dumps(facts).encode()).digest()[:16] if facts else b""


@contextmanager
def reading(folder: str) -> Iterator[None]:
    """Turns whatever transformers raises for a damaged folder into a refusal."""
    try:
        yield
    except RolltapError:
        raise
    except Exception as failure:
        cause = str(failure).strip().partition("\n")[0]
        raise invalid(FOLDER_FIELD, f"cannot load {folder!r} ({type(failure).__name__}: {cause})") from failure
