"""Where sessions are kept: SQLite, or Valkey or Redis, and a folder for large parts."""

from rolltap.router.store.base import Log, Store
from rolltap.router.store.opening import open_store

__all__ = ["Log", "Store", "open_store"]
