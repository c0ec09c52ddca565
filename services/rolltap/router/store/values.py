"""A small value that replicas share, with compare-and-swap, in SQLite or in Valkey."""

from sqlite3 import Connection

from rolltap.router.store.sqlite import Sqlite
from rolltap.router.store.valkey import PAST_MEMORY_LIMIT, Valkey

SCHEMA = "CREATE TABLE IF NOT EXISTS shared (name TEXT PRIMARY KEY, value BLOB NOT NULL)"

# The script also succeeds if the value is already the new one, because it is sent again when its reply is lost.
_SWAP = f"""
{PAST_MEMORY_LIMIT}
local value = redis.call('GET', ARGV[1]) or ''
if value == ARGV[2] then redis.call('SET', ARGV[1], ARGV[3]) end
return (value == ARGV[2] or value == ARGV[3]) and 1 or 0
"""


class SqliteValue:
    def __init__(self, sqlite: Sqlite, name: str) -> None:
        self._sqlite = sqlite
        self._name = name

    async def get(self) -> bytes:
        return await self._sqlite.read(self._get)

    async def swap(self, old: bytes, new: bytes) -> bool:
        def work(db: Connection) -> bool:
            if self._get(db) != old:
                return False
            db.execute("REPLACE INTO shared VALUES (?, ?)", (self._name, new))
            return True

        return await self._sqlite.write(work, urgent=True)

    def _get(self, db: Connection) -> bytes:
        row = db.execute("SELECT value FROM shared WHERE name = ?", (self._name,)).fetchone()
        return bytes(row[0]) if row else b""


class ValkeyValue:
    def __init__(self, valkey: Valkey, name: str) -> None:
        self._key = f"rolltap:{name}"
        self._get = valkey.script("return redis.call('GET', ARGV[1])")
        self._swap = valkey.script(_SWAP)

    async def get(self) -> bytes:
        return bytes(await self._get(self._key) or b"")

    async def swap(self, old: bytes, new: bytes) -> bool:
        return bool(await self._swap(self._key, old, new))
