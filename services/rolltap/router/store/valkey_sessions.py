"""Sessions as Valkey keys, which docs/reference/file-formats.md lists.

Each call is one script, on the server's clock.
"""

import secrets
from collections.abc import Mapping, Sequence
from hashlib import sha256
from typing import Any

from rolltap.router.store.base import Log
from rolltap.router.store.database import DELETE_MEMORY_SECONDS, FORMAT, REMEMBERED_EXPIRIES, Lifetime, check_format
from rolltap.router.store.valkey import PAST_MEMORY_LIMIT, Valkey

_PAGE = 500

# If the server restarted empty, the first router to call restores the store's id. If a new router gave it another id
# first, the two routers would use different folders of parts, so `_PRELUDE` refuses the old router.
_IDENTIFY = f"""
if redis.call('EXISTS', 'rolltap:store') == 0 then
  redis.call('HSET', 'rolltap:store', 'format', {FORMAT}, 'id', ARGV[1])
end
local store = redis.call('HMGET', 'rolltap:store', 'format', 'id')
"""

# ARGV is the proposed id, and the time to live in seconds for the sessions that the migration marks as held.
_MIGRATE = f"""{_IDENTIFY}
if store[1] == '1' then
  {PAST_MEMORY_LIMIT}
  local deadline = redis.call('TIME')[1] + tonumber(ARGV[2])
  for _, id in ipairs(redis.call('ZRANGE', 'rolltap:ids', 0, -1)) do
    redis.call('HSET', 'rolltap:session:' .. id, 'held', 1)
    redis.call('ZADD', 'rolltap:deadlines', deadline, id)
  end
  redis.call('HSET', 'rolltap:store', 'format', {FORMAT})
end
return store
"""

# ARGV is the store's id, the four numbers of its Lifetime, and then `args`. A session's `held` is '0' or '1'.
_PRELUDE = f"""{_IDENTIFY}
if store[1] ~= '{FORMAT}' or store[2] ~= ARGV[1] then
  return redis.error_reply('ERR it was replaced or upgraded since this router started: restart the router')
end
local least = {{['0'] = tonumber(ARGV[2]), ['1'] = tonumber(ARGV[3])}}
local extension = {{['0'] = tonumber(ARGV[4]), ['1'] = tonumber(ARGV[5])}}
local args = {{}}
for i = 6, #ARGV do args[i - 5] = ARGV[i] end
local clock = redis.call('TIME')
local now = clock[1] + clock[2] / 1e6

local function key(id) return 'rolltap:session:' .. id end
local function seconds_left(id)
  local deadline = redis.call('ZSCORE', 'rolltap:deadlines', id)
  return deadline and redis.call('EXISTS', key(id)) == 1 and deadline - now or 0
end
local function held(id) return redis.call('HGET', key(id), 'held') or '0' end
local function extend(id, hold)
  {PAST_MEMORY_LIMIT}
  redis.call('HSET', key(id), 'held', hold)
  redis.call('ZADD', 'rolltap:deadlines', now + extension[hold], id)
end
local function renew(id)
  local left, hold = seconds_left(id), held(id)
  if left > 0 and left < least[hold] then extend(id, hold) end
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
local id, header, hold = args[1], args[2], args[3]
if renew(id) then return redis.call('HGET', key(id), 'header') end
-- This write goes first, so that a full server refuses the whole script.
redis.call('ZADD', 'rolltap:ids', 0, id)
redis.call('UNLINK', key(id))
redis.call('HSET', key(id), 'header', header, 'length', 0)
redis.call('ZREM', 'rolltap:expiries', id)
extend(id, hold)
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
    "append": f"""
local id, header, index, writer, entry, hold, urgent = unpack(args, 1, 7)
if seconds_left(id) <= 0 or redis.call('HGET', key(id), 'header') ~= header then return 0 end
if redis.call('HGET', key(id), 'length') ~= index then
  return redis.call('HGET', key(id), 'writer:' .. index) == writer and 1 or 0
end
if urgent == '1' then {PAST_MEMORY_LIMIT} end
for i = 8, #args, 2 do redis.call('HSET', key(id), 'part:' .. args[i], args[i + 1]) end
redis.call('HSET', key(id), 'entry:' .. index, entry, 'writer:' .. index, writer, 'length', index + 1)
if hold == '1' and held(id) ~= hold then extend(id, hold) else renew(id) end
return 1
""",
    "release": """
local id, length = args[1], args[2]
if seconds_left(id) > 0 and held(id) == '1' and redis.call('HGET', key(id), 'length') == length then extend(id, '0') end
""",
    "expiry": """
local id = args[1]
local deadline = seconds_left(id) <= 0 and redis.call('ZSCORE', 'rolltap:deadlines', id)
return deadline and tonumber(deadline) <= now and deadline or redis.call('ZSCORE', 'rolltap:expiries', id)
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
    "purge": f"""
local purged = {{}}
for _, id in ipairs(args) do
  local deadline = redis.call('ZSCORE', 'rolltap:deadlines', id)
  if deadline and seconds_left(id) <= 0 then
    purged[#purged + 1] = {{id, held(id)}}
    remove(id)
    redis.call('ZADD', 'rolltap:expiries', deadline, id)
  end
end
redis.call('ZREMRANGEBYRANK', 'rolltap:expiries', 0, -{REMEMBERED_EXPIRIES + 1})
return purged
""",
}


class ValkeySessions:
    def __init__(self, valkey: Valkey, lifetime: Lifetime) -> None:
        self._valkey = valkey
        self._lifetime = lifetime
        self._seconds = (*lifetime, lifetime.extension(held=False), lifetime.extension(held=True))
        self._scripts = {name: valkey.script(_PRELUDE + body) for name, body in _SCRIPTS.items()}
        self._store_id = ""

    async def identify(self, proposal: str) -> str:
        version, store_id = await self._valkey.script(_MIGRATE)(proposal, self._lifetime.extension(held=True))
        check_format(int(version), f"the store at {self._valkey.address}")
        self._store_id = bytes(store_id).decode()
        return self._store_id

    async def create(self, session_id: str, header: bytes, *, hold: bool) -> bytes:
        return bytes(await self._run("create", session_id, header, int(hold)))

    async def read(self, session_id: str, start: int) -> Log | None:
        found = await self._run("read", session_id, start)
        return None if found is None else Log(found[0], found[1:])

    async def append(
        self,
        session_id: str,
        header: bytes,
        index: int,
        entry: bytes,
        records: Mapping[str, bytes],
        *,
        hold: bool,
        urgent: bool,
    ) -> bool:
        writer = secrets.token_bytes(16)  # lets a resent script recognise the entry that it already wrote
        pairs = [each for name, record in records.items() for each in (name.encode(), record)]
        flags = int(hold), int(urgent)
        return bool(await self._run("append", session_id, header, index, writer, entry, *flags, *pairs))

    async def release(self, session_id: str, length: int) -> None:
        await self._run("release", session_id, length)

    async def expiry(self, session_id: str) -> float | None:
        found = await self._run("expiry", session_id)
        return None if found is None else float(found)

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
        # A call without a key gets a random key, so that the script still answers True if it is resent.
        digest = sha256(key.encode()).hexdigest() if key else secrets.token_hex(16)
        return bool(await self._run("delete", session_id, digest))

    async def expired(self, limit: int) -> list[str]:
        return [each.decode() for each in await self._run("expired", limit)]

    async def purge(self, session_ids: Sequence[str]) -> dict[str, bool]:
        return {session_id.decode(): held == b"1" for session_id, held in await self._run("purge", *session_ids)}

    async def _run(self, name: str, *arguments: str | bytes | float) -> Any:
        return await self._scripts[name](self._store_id, *self._seconds, *arguments)
