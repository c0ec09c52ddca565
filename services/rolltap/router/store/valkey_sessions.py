"""Sessions as Valkey keys, which docs/session-store.md lists. Each call is one script, on the server's clock."""

import secrets
from collections.abc import Mapping, Sequence
from hashlib import sha256
from typing import Any

from rolltap.router.store.base import Log
from rolltap.router.store.database import DELETE_MEMORY_SECONDS, FORMAT, Lifetime, check_format
from rolltap.router.store.valkey import Valkey

_PAGE = 500

# A server that restarted empty gets its id back from the first router to call. If a new router named it first, the
# two would use different folders, so the old one is refused.
_IDENTIFY = f"""
if redis.call('EXISTS', 'rolltap:store') == 0 then
  redis.call('HSET', 'rolltap:store', 'format', {FORMAT}, 'id', ARGV[1])
end
local store = redis.call('HMGET', 'rolltap:store', 'format', 'id')
"""

# ARGV is the store's id, the ttl and the slack, and then `args`.
_PRELUDE = f"""{_IDENTIFY}
if store[1] ~= '{FORMAT}' or store[2] ~= ARGV[1] then
  return redis.error_reply('ERR it was replaced or upgraded since this router started: restart the router')
end
local ttl, slack, args = tonumber(ARGV[2]), tonumber(ARGV[3]), {{}}
for i = 4, #ARGV do args[i - 3] = ARGV[i] end
local clock = redis.call('TIME')
local now = clock[1] + clock[2] / 1e6

local function key(id) return 'rolltap:session:' .. id end
local function seconds_left(id)
  local deadline = redis.call('ZSCORE', 'rolltap:deadlines', id)
  return deadline and redis.call('EXISTS', key(id)) == 1 and deadline - now or 0
end
local function extend(id) redis.call('ZADD', 'rolltap:deadlines', now + ttl + slack, id) end
local function renew(id)
  local left = seconds_left(id)
  if left > 0 and left < ttl then extend(id) end
  return left > 0
end
local function remove(id)
  redis.call('UNLINK', key(id))
  redis.call('ZREM', 'rolltap:ids', id)
  redis.call('ZREM', 'rolltap:deadlines', id)
end
"""

_SCRIPTS = {
    "create": """
local id, header = args[1], args[2]
if renew(id) then return redis.call('HGET', key(id), 'header') end
-- A full server refuses only a script's first write, and never a removal. So this goes first.
redis.call('ZADD', 'rolltap:ids', 0, id)
redis.call('UNLINK', key(id))
redis.call('HSET', key(id), 'header', header, 'length', 0)
extend(id)
return header
""",
    "read": """
local id, start = args[1], tonumber(args[2])
if not renew(id) then return false end
local found = {redis.call('HGET', key(id), 'header')}
for i = start, redis.call('HGET', key(id), 'length') - 1 do
  found[#found + 1] = redis.call('HGET', key(id), 'entry:' .. i)
end
return found
""",
    "append": """
local id, index, writer, entry = args[1], args[2], args[3], args[4]
if not renew(id) then return 0 end
if redis.call('HGET', key(id), 'length') ~= index then
  return redis.call('HGET', key(id), 'writer:' .. index) == writer and 1 or 0
end
for i = 5, #args, 2 do redis.call('HSET', key(id), 'part:' .. args[i], args[i + 1]) end
redis.call('HSET', key(id), 'entry:' .. index, entry, 'writer:' .. index, writer, 'length', index + 1)
return 1
""",
    "record": """
local id, name, use = args[1], args[2], args[3] == '1'
if seconds_left(id) <= 0 then return false end
if use then renew(id) end
return redis.call('HGET', key(id), 'part:' .. name) or ''
""",
    "headers": """
local found = {}
for i, id in ipairs(redis.call('ZRANGEBYLEX', 'rolltap:ids', '(' .. args[1], '+', 'LIMIT', 0, args[2])) do
  found[i] = {id, seconds_left(id) > 0 and redis.call('HGET', key(id), 'header')}
end
return found
""",
    "delete": f"""
local id, memory = args[1], 'rolltap:deleted:' .. args[1] .. ':' .. args[2]
if seconds_left(id) <= 0 then return redis.call('EXISTS', memory) end
remove(id)
redis.call('SET', memory, '', 'EX', {DELETE_MEMORY_SECONDS})
return 1
""",
    "expired": "return redis.call('ZRANGEBYSCORE', 'rolltap:deadlines', '-inf', now, 'LIMIT', 0, args[1])",
    "purge": """
local purged = {}
for _, id in ipairs(args) do
  if seconds_left(id) <= 0 then
    remove(id)
    purged[#purged + 1] = id
  end
end
return purged
""",
}


class ValkeySessions:
    def __init__(self, valkey: Valkey, lifetime: Lifetime) -> None:
        self._valkey = valkey
        self._lifetime = lifetime
        self._scripts = {name: valkey.script(_PRELUDE + body) for name, body in _SCRIPTS.items()}
        self._store_id = ""

    async def identify(self, proposal: str) -> str:
        version, store_id = await self._valkey.script(_IDENTIFY + "return store")(proposal)
        check_format(int(version), f"the store at {self._valkey.address}")
        self._store_id = bytes(store_id).decode()
        return self._store_id

    async def create(self, session_id: str, header: bytes) -> bytes:
        return bytes(await self._run("create", session_id, header))

    async def read(self, session_id: str, start: int) -> Log | None:
        found = await self._run("read", session_id, start)
        return None if found is None else Log(found[0], found[1:])

    async def append(self, session_id: str, index: int, entry: bytes, records: Mapping[str, bytes]) -> bool:
        writer = secrets.token_bytes(16)  # by this, a resent script knows the entry for its own
        pairs = [each for name, record in records.items() for each in (name.encode(), record)]
        return bool(await self._run("append", session_id, index, writer, entry, *pairs))

    async def record(self, session_id: str, name: str, *, use: bool) -> bytes | None:
        found: bytes | None = await self._run("record", session_id, name, int(use))
        return found

    async def headers(self, after: str, limit: int) -> list[tuple[str, bytes]]:
        found: list[tuple[str, bytes]] = []
        size = min(limit, _PAGE)
        while len(found) < limit and (page := await self._run("headers", after, size)):
            found += [(session_id.decode(), header) for session_id, header in page if header is not None]
            after, size = page[-1][0].decode(), _PAGE
        return found[:limit]

    async def delete(self, session_id: str, key: str) -> bool:
        # A call with no key gets one of its own, so that it still answers True when it is resent.
        digest = sha256(key.encode()).hexdigest() if key else secrets.token_hex(16)
        return bool(await self._run("delete", session_id, digest))

    async def expired(self, limit: int) -> list[str]:
        return [each.decode() for each in await self._run("expired", limit)]

    async def purge(self, session_ids: Sequence[str]) -> list[str]:
        return [each.decode() for each in await self._run("purge", *session_ids)]

    async def _run(self, name: str, *arguments: str | bytes | float) -> Any:
        return await self._scripts[name](self._store_id, self._lifetime.ttl, self._lifetime.slack, *arguments)
