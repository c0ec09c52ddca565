"""Where sessions are kept: SQLite, or Valkey or Redis, and a folder for large parts."""

from rolltap.router.store.base import Store
from rolltap.router.store.opening import open_store

__all__ = ["Store", "open_store"]
